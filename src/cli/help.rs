//! The examples under `--help`, and completions for shells.

use std::io::Write;

use clap::{Args, Command};
use clap_complete::Shell;
use quorate::flags::Failure;

/// Each example is shown under its subcommand. The first for each of [`FIRST_STEPS`] is also shown in the main help.
const EXAMPLES: &str = "\
quorate dev
quorate dev --port 12379 --data-dir /tmp/try
quorate status
quorate status --endpoints 10.0.0.1:2379,10.0.0.2:2379 --json
quorate inspect quorate-dev/dev1
quorate put greeting hello
quorate get greeting
quorate get pets/ --prefix
quorate del pets/ --prefix
quorate watch pets/ --prefix
quorate register web 10.0.0.5:8080
quorate resolve web
quorate datacenter join https://west.example:2379 --cacert ca.pem --remote-user root
quorate datacenter list
quorate leader run backup host-a -- ./backup.sh
quorate leader watch zk://10.0.0.1,10.0.0.2/mesos
quorate service apply web.toml
quorate service wait web
quorate host list
quorate agent --endpoints 10.0.0.1:2379
quorate grpc-proxy start --endpoints 10.0.0.1:2379
quorate gateway start --endpoints 10.0.0.1:2379,10.0.0.2:2379
quorate snapshot save backup.db
quorate snapshot restore backup.db --data-dir restored
quorate zk import zk://10.0.0.1,10.0.0.2
quorate zk bench zk://127.0.0.1:2181 --writes 50
quorate consul token create traefik --description edge
quorate consul import http://10.0.0.1:8500
quorate bench put
quorate completions bash";
const FIRST_STEPS: [&str; 3] = ["dev", "put", "status"];
const MEMBER_EXAMPLE: &str = "quorate --name a --data-dir /var/lib/quorate --listen-zk-urls zk://127.0.0.1:2181";
const EXIT_CODES: &str = "Exit codes:\n  0  Nothing is wrong\n  3  The cluster serves, but needs attention\n  \
                          1  It refuses some requests or all, or no member answers\n\n";

fn examples_of(subcommand: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |example| example.split(' ').nth(1) == Some(subcommand))
}

fn section<'a>(examples: impl Iterator<Item = &'a str>) -> String {
    examples.fold("Examples:".to_owned(), |text, example| format!("{text}\n  {example}"))
}

pub fn with_examples(command: Command) -> Command {
    let first_steps = FIRST_STEPS.iter().filter_map(|name| examples_of(name).next()).chain([MEMBER_EXAMPLE]);
    command.after_help(section(first_steps)).mut_subcommands(|subcommand| {
        let name = subcommand.get_name().to_owned();
        subcommand.after_help(format!(
            "{}{}",
            if name == "status" { EXIT_CODES } else { "" },
            section(examples_of(&name))
        ))
    })
}

#[derive(Args)]
pub struct Completions {
    /// The shell that is to read them
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut command: Command) -> Result<(), Failure> {
        // Generate into a buffer, since `clap_complete` would panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "quorate", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::Arguments;

    #[test]
    fn every_example_parses_and_every_subcommand_has_one() {
        for example in EXAMPLES.lines().chain([MEMBER_EXAMPLE]) {
            Arguments::try_parse_from(example.split(' '))
                .map_err(|error| format!("{example}: {error}"))
                .map(drop)
                .unwrap();
        }
        for subcommand in Arguments::command().get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
            assert!(examples_of(subcommand.get_name()).next().is_some(), "{}", subcommand.get_name());
        }
    }
}
