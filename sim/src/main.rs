//! `quorate-sim`: runs one seed or sweeps many.

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{Args, Parser};
use indicatif::{ProgressBar, ProgressStyle};
use quorate_sim::env::runtime::{current_host, elapsed};
use quorate_sim::journal::Path;
use quorate_sim::run::report::Report;
use quorate_sim::run::scenario;
use quorate_sim::run::sweep::{Sweep, shrink};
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
    /// Write the run, or a sweep's first failure, as an HTML timeline
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the members' logs through this filter, such as `info` or `quorate=debug`
    #[arg(long, value_name = "FILTER", conflicts_with = "seeds")]
    log: Option<String>,
    /// Do not look for the fewest faults that still fail
    #[arg(long)]
    no_shrink: bool,
    /// End a sweep after this many failing seeds
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    failures: u32,
    /// How many seeds to run at once [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    threads: Option<std::num::NonZeroUsize>,
}

fn seed_range(text: &str) -> Result<Range<u64>, String> {
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| "expected a range with a seed in it, such as 0..1000".to_owned())
}

fn main() -> ExitCode {
    let Command::Run(run) = Command::parse();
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
    /// Runs one seed. Returns whether it passed, and the run to report.
    fn single(&self, seed: u64) -> (bool, Option<Outcome>) {
        if let Some(filter) = &self.log {
            let stamp: fn(&mut Writer) -> std::fmt::Result = |out| {
                let host = current_host().map_or_else(|| "-".to_owned(), |host| host.to_string());
                write!(out, "{:10.6} {host}", elapsed().as_secs_f64())
            };
            tracing_subscriber::fmt().with_env_filter(filter).with_timer(stamp).with_ansi(false).init();
        }
        let plan = Plan::from_seed(seed);
        let outcome = scenario::run(match &self.faults {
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
        println!("{summary}");
        (clean, Some(outcome))
    }

    fn sweep(&self, seeds: Range<u64>) -> (bool, Option<Outcome>) {
        let threads = self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from);
        let style =
            ProgressStyle::with_template("{wide_bar} {pos}/{len} seeds, {eta} left").expect("the template is sound");
        let (total, started) = (seeds.end - seeds.start, (Instant::now(), cpu_time()));
        let progress = ProgressBar::new(total).with_style(style);
        let sweep = Sweep::run(seeds, threads, self.failures as usize, |outcome| {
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

        Path::ALL.iter().for_each(|path| println!("{:>10}  {}", sweep.coverage.get(path).unwrap_or(&0), path.name()));
        let missed = sweep.paths_missed();
        let Sweep { seeds_run, simulated, operations, failures, .. } = sweep;
        let (failed, simulated) = (failures.len(), simulated.as_secs());
        let shown = failures.into_iter().map(|failure| self.explain(failure)).reduce(|first, _| first);
        println!(
            "{seeds_run} seeds, {failed} failed: {simulated} simulated seconds and {operations} operations in {took:.1?}, \
             {speed:.0} simulated seconds per CPU second"
        );
        // A sweep of only a few seeds is not expected to reach every rare path.
        let thin = failed == 0 && seeds_run >= 200 && !missed.is_empty();
        if thin {
            println!("FAILED: never reached {}", missed.join(", "));
        }
        (failed == 0 && !thin, shown)
    }

    /// Prints a failure and the command that replays it. Returns the failure, shrunk unless the flags forbid that.
    fn explain(&self, failure: Outcome) -> Outcome {
        let all = Plan::from_seed(failure.plan.seed).faults.len();
        let keep_whole = self.no_shrink || self.log.is_some();
        let failure = if keep_whole { failure } else { shrink(failure, scenario::run) };
        let Plan { seed, faults, .. } = &failure.plan;
        failure.violations.iter().take(3).for_each(|violation| println!("seed {seed}: {violation}"));
        if !keep_whole {
            println!("it fails with {} of its {all} faults:", faults.len());
            for (number, fault) in faults {
                println!(
                    "  {number}: at {:.3?} for {:.3?}, {:?} on {:?}",
                    fault.at, fault.lasts, fault.kind, fault.victims
                );
            }
        }
        let numbers: Vec<_> = faults.iter().map(|(number, _)| number.to_string()).collect();
        let only = if faults.len() < all { format!(" --faults {}", numbers.join(",")) } else { String::new() };
        println!("replay: cargo run --release -p quorate-sim -- run --seed {seed} --no-shrink{only}");
        failure
    }
}

fn cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
