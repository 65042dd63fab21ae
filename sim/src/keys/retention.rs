//! Checks when automatic compaction is due, and exactly how far it goes.

use std::time::Duration;

use quorate_state::Revision;
use quorate_state::keys::retention::{Compactor, Retention};

use crate::check::expect::same;
use crate::dice::Dice;

const SAMPLES: usize = 200;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let kept = Duration::from_millis(dice.pick(&[200, 1000, 60_000, 3_600_000, 10_000_000]));
    check_samples(dice, Retention::Time(kept), kept.min(Duration::from_secs(3600)))?;
    let kept = dice.pick(&[1, 10, 100]);
    check_samples(dice, Retention::Revisions(kept), Duration::from_secs(300))
}

fn check_samples(dice: &mut Dice, retention: Retention, period: Duration) -> Result<(), String> {
    let (mut now, mut revision, mut samples) = (dice.millis(0..5000), 1, Vec::new());
    let (mut compactor, mut due) = (Compactor::new(retention, now), now + period);
    let interval = compactor.sample_interval();
    same("the time between samples", interval, (period / 10).max(Duration::from_millis(50)))?;
    let busy_percent = dice.pick(&[5, 50, 100]);
    for _ in 0..SAMPLES {
        samples.push((now, revision));
        let point = match retention {
            Retention::Revisions(kept) => revision - kept as i64,
            Retention::Time(kept) => samples.iter().rfind(|&&(at, _)| at + kept <= now).map_or(0, |&(_, then)| then),
        };
        let expected = (now >= due && point > 1).then_some(Revision(point));
        same("the revision to compact to", compactor.handle_sample(now, Revision(revision)), expected)?;
        // A compaction can fail, and is then still due.
        if expected.is_some() && dice.percent(70) {
            compactor.handle_compacted(now);
            due = now + period;
        }
        now += if dice.percent(90) { interval } else { dice.around(interval) };
        revision += if dice.percent(busy_percent) { dice.pick(&[1, 1, 7]) } else { 0 };
    }
    Ok(())
}
