//! Draws commands and variables from pieces whose expansion is known, and checks what an instance is started with.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_state::services::edits::Edit;
use quorate_state::services::keys::PlacementId;
use quorate_state::services::records::{Host, Placement, TargetState};
use quorate_state::services::spec::{Resources, Spec};
use quorate_state::services::supervision::launch::{InstanceRecord, Launch};
use quorate_state::{Revision, Store};

use super::super::{Verdict, same};
use super::default_spec;
use crate::dice::Dice;

type Variables = BTreeMap<String, String>;

/// A text as it is typed and as it is expanded. Only in a command does `$$` always stand for a dollar sign.
fn draw_text(dice: &mut Dice, variables: &Variables, is_command: bool) -> (String, String) {
    let pieces = (0..=dice.below(3)).map(|_| {
        let (name, value) = dice.pick(&Vec::from_iter(variables));
        let typed = |text: &str| (text.to_owned(), text.to_owned());
        match dice.below(9) {
            0..3 => (format!("${{{name}}}"), value.clone()),
            3 => (format!("$${{{name}}}"), format!("${{{name}}}")),
            4 if is_command => ("$$".to_owned(), "$".to_owned()),
            4 => typed(dice.pick(&["$$x", "${OTHER}"])),
            5 => typed(dice.pick(&["$PORT", "$QUORATE_HOST", "$x"])),
            _ => typed(dice.pick(&["é", "a b", "}"])),
        }
    });
    pieces.collect()
}

pub fn check(dice: &mut Dice) -> Verdict {
    let [port, id, instances, token] = [(); 4].map(|()| dice.within(1..1000) as u16);
    let names = ["SERVICE", "HOST", "ADDRESS", "DATACENTER", "INSTANCE", "INSTANCE_COUNT", "FENCING_TOKEN"];
    let values = ["web", "h1", "10.0.0.1", "east"]
        .map(str::to_owned)
        .into_iter()
        .chain([id, instances, token].map(|it| it.to_string()));
    let mut variables = Variables::from_iter(names.map(|name| format!("QUORATE_{name}")).into_iter().zip(values));
    variables.insert("PORT".to_owned(), port.to_string());
    let [folder, own] = [(); 2].map(|()| draw_text(dice, &variables, false));
    variables.insert("OWN".to_owned(), own.1);
    let (command, words): (Vec<_>, _) = (0..2).map(|_| draw_text(dice, &variables, true)).unzip();
    let spec = Spec {
        command: command.clone(),
        folder: Some(format!("/{}", folder.0)),
        env: [("OWN".to_owned(), own.0.clone())].into(),
        at_most_one: dice.percent(50),
        stop_timeout: Duration::from_secs(dice.within(9..12)),
        ..default_spec("web", "")
    };
    same(&spec, spec.check().is_ok(), true)?;

    let has_bare_name = |text: &String| text.contains("$PORT") || text.contains("$QUORATE_");
    let remarks = [
        (own.0.contains("${OTHER}"), "env.OWN: ${OTHER} stays as typed"),
        (folder.0.contains("${OTHER}"), "folder: ${OTHER} stays as typed"),
        (command.iter().filter(|word| !word.contains(' ')).chain([&own.0]).any(has_bare_name), "needs braces"),
        (spec.at_most_one && spec.stop_timeout.as_secs() > 10, "stop_timeout: at_most_one cuts it short"),
    ];
    let edit = Edit::apply(Store::default().view(), &[("web".to_owned(), spec.clone())].into(), false);
    let notes = Vec::from_iter(edit.into_iter().flat_map(|edit| edit.changes).flat_map(|change| change.notes));
    same(
        (&spec, &notes),
        remarks.map(|(_, words)| notes.iter().any(|note| note.contains(words))),
        remarks.map(|it| it.0),
    )?;
    same(&notes, notes.len(), remarks.iter().filter(|it| it.0).count())?;

    let host = Host {
        agent: "agent".into(),
        key: None,
        datacenter: "east".to_owned(),
        address: [10, 0, 0, 1].into(),
        capacity: Resources::default(),
        labels: BTreeMap::new(),
        ttl_seconds: 15,
        unenforced: None,
        refusal: None,
    };
    let placement = Placement {
        want: TargetState::Run,
        agent: host.agent.clone(),
        edition: "version".into(),
        instances: instances.into(),
        resources: spec.resources,
        port: None,
        ttl_seconds: None,
        key: None,
        may_finish: false,
    };
    let started_at =
        dice.percent(80).then(|| ([10, 0, 0, dice.pick(&[1, 2])].into(), dice.pick(&["east", "west"]).into()));
    let record = InstanceRecord {
        placement_id: PlacementId {
            service: "web".into(),
            id: id.into(),
            token: Revision(token.into()),
            host: "h1".into(),
        },
        placement,
        spec: spec.into(),
        port,
        crashes: 0,
        is_paused: false,
        started_at: started_at.clone(),
        start_ms: None,
        was_listed: false,
    };
    let has_moved = started_at.is_some_and(|place| place != (host.address, host.datacenter.clone()));
    same(&record.started_at, record.has_outdated_location(&host), has_moved)?;
    same(
        &record.spec,
        record.launch(&command, &host),
        Launch { words, variables, folder: Some(format!("/{}", folder.1)) },
    )
}
