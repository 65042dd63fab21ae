//! `quorate-sim`: runs one seed, sweeps a range of them, or runs fresh ones until it is stopped.

use std::convert::Infallible;
use std::io::{ErrorKind, Write};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use clap::{Args, Parser};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use quorate_sim::env::runtime::{current_host, elapsed};
use quorate_sim::faults::kinds::Fault;
use quorate_sim::journal::Path;
use quorate_sim::run::report::Report;
use quorate_sim::run::sweep::{Sweep, shrink};
use quorate_sim::run::{extra_scenarios, scenario};
use quorate_sim::{Outcome, Plan};
use tracing_subscriber::fmt::format::Writer;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Quorate under simulated faults. The same seed always plays out the same way.
#[derive(Parser)]
#[command(name = "quorate-sim", version)]
enum Command {
    /// Run one seed, or sweep a range of them
    Run(Run),
    /// Run fresh seeds until stopped, and keep each failure in a file with the command that replays it
    Soak(Soak),
}

#[derive(Args)]
struct Soak {
    /// Where to keep the failures
    #[arg(long, value_name = "FOLDER", default_value = "target/soak")]
    keep_in: PathBuf,
    /// The first seed [default: the microseconds since 1970]
    #[arg(long, value_name = "N")]
    from: Option<u64>,
    /// How many seeds to run at once [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    threads: Option<NonZeroUsize>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("which").required(true).args(["seed", "seeds"]))]
struct Run {
    /// The seed to run
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The seeds to sweep: from A up to, but not including, B
    #[arg(long, value_name = "A..B", value_parser = seed_range)]
    seeds: Option<Range<u64>>,
    /// Keep only these of the seed's faults; give no number to keep none
    #[arg(long, value_name = "N,...", value_delimiter = ',', num_args = 0..=1, conflicts_with = "seeds")]
    faults: Option<Vec<usize>>,
    /// Run only a seed's extra scenario and its scenarios of the engine alone
    #[arg(long, conflicts_with = "faults")]
    extra_only: bool,
    /// Run only a seed's direct scenarios, which need no cluster
    #[arg(long, conflicts_with_all = ["faults", "extra_only"])]
    direct_only: bool,
    /// Write the run, or a sweep's first failure, as an HTML timeline
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the members' logs through this filter, such as `info` or `quorate=debug`
    #[arg(long, value_name = "FILTER", conflicts_with = "seeds")]
    log: Option<String>,
    /// Also print how often a sweep has used each field of a request, and each error
    #[arg(long, conflicts_with = "seed")]
    usage: bool,
    /// In a sweep, count a seed as failed only if this checker fails
    #[arg(long, value_name = "NAME", conflicts_with = "seed")]
    checker: Option<String>,
    /// Do not look for the fewest faults that still fail
    #[arg(long)]
    no_shrink: bool,
    /// End a sweep after this many failing seeds
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    failures: u32,
    /// How many seeds to run at once [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    threads: Option<NonZeroUsize>,
}

fn seed_range(text: &str) -> Result<Range<u64>, String> {
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| "expected a range with a seed in it, such as 0..1000".to_owned())
}

fn main() -> ExitCode {
    let run = match Command::parse() {
        Command::Run(run) => run,
        Command::Soak(soak) => {
            let Err(error) = soak.run();
            eprintln!("quorate-sim: cannot write to {:?}: {error}", soak.keep_in);
            return ExitCode::FAILURE;
        }
    };
    let (clean, shown) = match run.seeds.clone() {
        Some(seeds) => run.sweep(seeds),
        None => run.single(run.seed.unwrap_or_default()),
    };
    if let (Some(path), Some(outcome)) = (&run.report, &shown)
        && let Err(error) = std::fs::write(path, Report(outcome).to_string())
    {
        eprintln!("quorate-sim: cannot write {path:?}: {error}");
        return ExitCode::FAILURE;
    }
    if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

impl Run {
    fn scenario(&self) -> fn(Plan) -> Outcome {
        match (self.extra_only, self.direct_only) {
            (true, _) => extra_scenarios::run_alone,
            (_, true) => extra_scenarios::run_direct,
            _ => scenario::run,
        }
    }

    /// The flag that chose a part of each seed, if one did.
    fn part(&self) -> Option<&'static str> {
        self.extra_only.then_some("--extra-only").or(self.direct_only.then_some("--direct-only"))
    }

    /// Runs one seed. Returns whether it passed, and the run to report.
    fn single(&self, seed: u64) -> (bool, Option<Outcome>) {
        if let Some(filter) = &self.log {
            let stamp: fn(&mut Writer) -> std::fmt::Result = |out| {
                let host = current_host().map_or_else(|| "-".to_owned(), |host| host.to_string());
                write!(out, "{:10.6} {host}", elapsed().as_secs_f64())
            };
            tracing_subscriber::fmt()
                .with_env_filter(filter)
                .with_timer(stamp)
                .with_ansi(false)
                .log_internal_errors(false)
                .init();
        }
        let plan = Plan::from_seed(seed);
        let count = plan.faults.len();
        if let Some(unknown) =
            self.faults.iter().flatten().find(|&&wanted| plan.faults.iter().all(|(number, _)| *number != wanted))
        {
            eprintln!("quorate-sim: none of the {count} faults of seed {seed} has the number {unknown}");
            return (false, None);
        }
        let outcome = self.scenario()(match &self.faults {
            Some(numbers) => plan.keeping_faults(numbers),
            None => plan,
        });
        let (clean, operations) = (outcome.violations.is_empty(), outcome.history.operations.len());
        let verdict = if clean { "clean" } else { "FAILED" };
        let summary = format!(
            "seed {seed}: {verdict}, {:.1?} simulated, {operations} operations, trace {:016x}",
            outcome.simulated, outcome.trace_hash
        );
        let outcome = if clean { outcome } else { self.explain(outcome) };
        print_line(&summary);
        (clean, Some(outcome))
    }

    fn sweep(&self, seeds: Range<u64>) -> (bool, Option<Outcome>) {
        let threads = threads_or_all(self.threads);
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len} seeds, {eta} left").expect("the template is sound");
        let (total, started) = (seeds.end - seeds.start, (Instant::now(), cpu_time()));
        let progress = ProgressBar::new(total).with_style(style);
        let sweep = Sweep::run(seeds, self.scenario(), threads, self.failures as usize, |outcome| {
            let first_checker = outcome.violations.first().map(|violation| violation.checker);
            outcome.violations.retain(|violation| self.checker.as_ref().is_none_or(|only| only == violation.checker));
            if let Some(other) = first_checker.filter(|_| outcome.violations.is_empty()) {
                progress.suspend(|| eprintln!("seed {} is not counted, though it failed: {other}", outcome.plan.seed));
            }
            progress.inc(1);
            if let Some(violation) = outcome.violations.first() {
                progress.suspend(|| eprintln!("seed {} failed: {}", outcome.plan.seed, violation.checker));
            } else if progress.is_hidden() && progress.position().is_multiple_of(total.div_ceil(10)) {
                eprintln!("{}/{total} seeds", progress.position());
            }
        });
        progress.finish_and_clear();
        let (took, speed) =
            (started.0.elapsed(), sweep.simulated.as_secs_f64() / (cpu_time() - started.1).as_secs_f64());

        for path in Path::ALL {
            print_line(&format!("{:>10}  {}", sweep.coverage.get(path).unwrap_or(&0), path.name()));
        }
        if self.usage {
            sweep.usage.iter().for_each(|(name, count)| print_line(&format!("{count:>10}  {name}")));
        }
        let missed = sweep.missed();
        let Sweep { seeds_run, simulated, operations, failures, .. } = sweep;
        let (failed, simulated) = (failures.len(), simulated.as_secs());
        let shown = failures.into_iter().map(|failure| self.explain(failure)).reduce(|first, _| first);
        print_line(&format!(
            "{seeds_run} seeds, {failed} failed: {simulated} simulated seconds and {operations} operations in {took:.1?}, \
             {speed:.0} simulated seconds per CPU second"
        ));
        // A sweep of only a few seeds is not expected to reach every rare path.
        let thin = failed == 0 && seeds_run >= 200 && self.part().is_none() && !missed.is_empty();
        if thin {
            print_line(&format!("FAILED: never reached {}", missed.join(", ")));
        }
        (failed == 0 && !thin, shown)
    }

    /// Prints a failure and the command that replays it. Returns the failure, shrunk unless the flags forbid that.
    fn explain(&self, failure: Outcome) -> Outcome {
        let keep_whole = self.no_shrink || self.part().is_some() || self.log.is_some();
        let failure = if keep_whole { failure } else { shrink(failure, scenario::run) };
        print_line(&describe(&failure, !keep_whole, self.part()));
        failure
    }
}

impl Soak {
    fn run(&self) -> std::io::Result<Infallible> {
        const SEEDS_PER_ROUND: u64 = 200;
        std::fs::create_dir_all(&self.keep_in)?;
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let (first, mut failed) = (self.from.unwrap_or_else(now), 0);
        let mut next = first;
        print_line(&format!("running seeds from {first} on, with a line for every {SEEDS_PER_ROUND}; Ctrl-C stops"));
        loop {
            // Each failure is written at once, since the only way to end a soak is to kill it.
            let kept = Mutex::new(Ok(()));
            let keep = |outcome: &mut Outcome| {
                if !outcome.violations.is_empty() {
                    let path = self.keep_in.join(format!("{}.txt", outcome.plan.seed));
                    std::fs::write(&path, describe(outcome, false, None) + "\n")
                        .unwrap_or_else(|error| *kept.lock() = Err(error));
                    print_line(&format!("seed {} failed: see {}", outcome.plan.seed, path.display()));
                }
            };
            let seeds = next..next.saturating_add(SEEDS_PER_ROUND);
            next = seeds.end;
            failed += Sweep::run(seeds, scenario::run, threads_or_all(self.threads), usize::MAX, keep).failures.len();
            kept.into_inner()?;
            print_line(&format!("seeds {first}..{next}: {failed} failed"));
        }
    }
}

/// The first violations of a run, with the faults that are left if it `is_shrunk`, and the command that replays it.
fn describe(failure: &Outcome, is_shrunk: bool, part: Option<&str>) -> String {
    let Plan { seed, faults, .. } = &failure.plan;
    let all = Plan::from_seed(*seed).faults.len();
    let mut lines =
        Vec::from_iter(failure.violations.iter().take(3).map(|violation| format!("seed {seed}: {violation}")));
    if is_shrunk {
        lines.push(format!("it fails with {} of its {all} faults:", faults.len()));
        lines.extend(faults.iter().map(|(number, Fault { at, lasts, kind, victims })| {
            format!("  {number}: at {at:.3?} for {lasts:.3?}, {kind:?} on {victims:?}")
        }));
    }
    let numbers: Vec<_> = faults.iter().map(|(number, _)| number.to_string()).collect();
    let only = match part {
        Some(flag) => format!(" {flag}"),
        None if faults.len() < all => format!(" --faults {}", numbers.join(",")),
        None => String::new(),
    };
    lines.push(format!("replay: cargo run --profile simulator -p quorate-sim -- run --seed {seed} --no-shrink{only}"));
    lines.join("\n")
}

/// Ends the program when stdout fails, where `println!` would panic. A reader such as `head` may close it on purpose.
fn print_line(line: &str) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}") {
        if error.kind() != ErrorKind::BrokenPipe {
            eprintln!("quorate-sim: cannot write to stdout: {error}");
        }
        std::process::exit(1);
    }
}

fn threads_or_all(threads: Option<NonZeroUsize>) -> usize {
    threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
}

fn cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
