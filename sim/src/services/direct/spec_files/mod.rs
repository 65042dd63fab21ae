//! Draws specs, and writes them as TOML in drawn ways. A sound file has to be read as its spec, and a file with a
//! mistake has to be refused with the line, the key and the cause.

mod amounts;
mod draft;
mod mistakes;
mod variables;

use std::time::Duration;

use quorate_state::proto::own::SpecFile;
use quorate_state::services::edits::read_specs;
use quorate_state::services::read_spec;
use quorate_state::services::records::{Record, Service, TargetState};
use quorate_state::services::spec::Spec;

use self::draft::Draft;
pub use self::draft::default_spec;
use super::{Verdict, refused, same};
use crate::dice::Dice;

const ROUNDS: usize = 6;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let mut previous = default_spec("web", "serve");
    for _ in 0..ROUNDS {
        let draft = Draft::draw(dice);
        check_sound(dice, &draft)?;
        check_version(&draft.spec, &previous)?;
        (0..2).try_for_each(|_| mistakes::check(dice, draft.clone()))?;
        amounts::check(dice)?;
        variables::check(dice)?;
        previous = draft.spec;
    }
    check_limit(dice, previous)
}

fn check_sound(dice: &mut Dice, draft: &Draft) -> Verdict {
    let (text, mut spec) = (draft.write(dice).0, draft.spec.clone());
    let (files, cluster_version) =
        (vec![SpecFile { file: String::new(), text }; dice.pick(&[1, 1, 1, 1, 2])], dice.pick(&[1, 2, 2]));
    let read = read_specs(&files, cluster_version);
    if cluster_version == 1 {
        let has_new_tag = spec.tags.iter().any(|tag| tag.contains(' '));
        if has_new_tag
            || spec.shutdown_delay.is_some()
            || spec.update.probation.is_some()
            || !spec.placement.fallback.is_empty()
        {
            return refused(files, read, "once every member has been upgraded");
        } else if spec.update.min_healthy >= *spec.update.deadline.get_or_insert(Duration::from_secs(30)) {
            return refused(files, read, "min_healthy has to be below");
        }
    }
    if files.len() > 1 {
        return refused(files, read, "are the service");
    }
    same(&files, read.map_err(|error| format!("{error:?}")), Ok([(spec.name.clone(), spec.clone())].into()))?;
    same("shutdown_delay", spec.shutdown_delay(), spec.shutdown_delay.unwrap_or(Duration::from_secs(5)))?;
    let service = Service { desired: TargetState::Run, restarts: dice.roll(), spec };
    same("a stored service", Service::decode(&service.encode()), Ok(service))
}

/// A version follows the count of restarts and all that a process can see, and nothing else.
fn check_version(spec: &Spec, other: &Spec) -> Verdict {
    let Spec { instances, placement, update, restart_all_on_instance_change, .. } = other.clone();
    let alike = Spec { instances, placement, update, restart_all_on_instance_change, ..spec.clone() };
    let is_same = [alike.id(0), spec.id(1), other.id(0)].map(|id| id == spec.id(0));
    same(("which versions are the same", spec, other), is_same, [true, false, alike == *other])
}

/// Pads a stored spec, a file or a record to its limit, or one byte beyond.
fn check_limit(dice: &mut Dice, mut spec: Spec) -> Verdict {
    let excess = dice.below(2);
    let pad = |text: &str, limit: usize| text.to_owned() + &" ".repeat(limit + excess - text.len());
    let (what, is_accepted) = match dice.below(3) {
        0 => {
            let bytes = serde_json::to_vec(&spec).map_or(0, |json| json.len());
            spec.command[0] += &" ".repeat((64 << 10) + excess - bytes);
            ("spec", spec.check().is_ok())
        }
        1 => ("file", read_spec("", &pad("name = 'web'\ncommand = ['serve']", 256 << 10)).is_ok()),
        _ => {
            let record = Service { desired: TargetState::Run, restarts: 0, spec }.encode();
            ("record", Service::decode(pad(&String::from_utf8_lossy(&record), 1 << 20).as_bytes()).is_ok())
        }
    };
    same(format!("whether a {what} of {excess} bytes over the limit is accepted"), is_accepted, excess == 0)
}
