//! Runs a fixed set of seeds, and checks that a seed gives the same run every time.

use std::process::Command;

use quorate_sim::Plan;
use quorate_sim::check::Violation;
use quorate_sim::run::report::Report;
use quorate_sim::run::scenario;
use quorate_sim::run::sweep::{Sweep, shrink};

fn trace(seed: u64) -> u64 {
    scenario::run(Plan::from_seed(seed)).trace_hash
}

#[test]
fn a_fixed_set_of_seeds_is_clean_and_reaches_every_rare_path() {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let sweep = Sweep::run(0..250, scenario::run, threads, 1, |_| {});
    sweep.failures.iter().for_each(|failure| _ = failure.assert_clean());
    assert_eq!((sweep.seeds_run, sweep.missed()), (250, vec![]));
}

#[test]
fn a_seed_gives_one_trace_in_one_process_on_parallel_threads_and_in_another_process() {
    let mut traces = Vec::new();
    for seed in 1000..1008 {
        let first = trace(seed);
        let parallel =
            std::thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| trace(seed))).map(|run| run.join().unwrap()));
        assert_eq!([trace(seed), parallel[0], parallel[1]], [first; 3], "seed {seed}");

        let output = Command::new(env!("CARGO_BIN_EXE_quorate-sim"))
            .args(["run", "--seed", &seed.to_string()])
            .output()
            .unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && printed.ends_with(&format!("trace {first:016x}\n")), "{printed}");
        assert!(!traces.contains(&first));
        traces.push(first);
    }
}

#[test]
fn a_closed_stdout_ends_the_program_without_a_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = Command::new(env!("CARGO_BIN_EXE_quorate-sim"))
        .args(["run", "--seed", "0", "--direct-only"])
        .stdout(writer)
        .output()
        .unwrap();
    assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap().as_str()), (Some(1), ""));
}

#[test]
fn a_fault_that_the_seed_lacks_is_refused() {
    let arguments = ["run", "--seed", "0", "--faults", "999"];
    let output = Command::new(env!("CARGO_BIN_EXE_quorate-sim")).args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("has the number 999"));
}

#[test]
fn shrinking_finds_the_faults_that_matter_and_the_report_shows_the_failure_as_text() {
    // Simulates a bug that needs two particular faults together.
    let run = |plan: Plan| {
        let numbers: Vec<usize> = plan.faults.iter().map(|(number, _)| *number).collect();
        let mut outcome = quorate_sim::simulate(plan, async |_, _| {});
        if numbers.contains(&2) && numbers.contains(&5) {
            let (message, at) = ("<script>".to_owned(), outcome.simulated);
            outcome.violations.push(Violation { checker: "planted", message, at, operations: Vec::new() });
        }
        outcome
    };
    let plan = (0..).map(Plan::from_seed).find(|plan| plan.faults.len() > 12).unwrap();
    let shrunk = shrink(run(plan), run);
    assert_eq!(shrunk.plan.faults.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [2, 5]);
    let page = Report(&shrunk).to_string();
    assert!(page.contains("planted") && page.contains("&#60;script&#62;") && !page.contains("<script"));
}
