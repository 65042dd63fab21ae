//! Changes to the keys that bypass the commands, as with etcdctl.

use quorate_state::services::keys::{HOSTS, Name, PLACEMENTS, PlacementId, ROLLOUTS, SERVICES, named};
use quorate_state::services::records::{Record, Service, TargetState};

use super::super::spec_files::default_spec;
use super::super::{Verdict, refused, same};
use super::records::Declaration;
use super::world::World;

impl World {
    pub fn tamper(&mut self, name: &Name, host: &Name, place: Option<PlacementId>) -> Verdict {
        match (self.dice.below(8), place) {
            (0 | 1, _) => return self.spoil_service(name),
            (2 | 3, _) => {
                self.write(named(SERVICES, name), None);
                self.records.services.remove(name);
            }
            (4, _) => {
                self.write(named(HOSTS, host), Some("{".into()));
                self.records.hosts.insert(host.clone(), None);
            }
            (5, Some(place)) => {
                self.write(place.key(PLACEMENTS), None);
                self.records.schedule.placements.remove(&place);
                // That may relieve a host, which only a new scheduler is sure to notice.
                self.change_leader();
            }
            (6, Some(place)) => return self.imitate_placement(&place),
            (_, place) => return self.spoil_schedule(name, place),
        }
        Ok(())
    }

    /// The scheduler leaves alone any key that only looks like one of its own.
    fn imitate_placement(&mut self, PlacementId { service, id, token, host }: &PlacementId) -> Verdict {
        let paths = [
            format!("{host}/{service}/0{id}/{token}"),
            format!("{host}/{service}/{id}/+{token}"),
            format!("{host}/{service}/{id}/{token}/1"),
            format!("{host}!/{service}/{id}/{token}"),
            format!("{host}/{service}!/{id}/{token}"),
        ];
        let key = named(PLACEMENTS, &self.dice.pick(&paths));
        self.write(key.clone(), Some("{".into()));
        self.schedule()?;
        same(&key, self.read(key.clone()), Some("{".into()))
    }

    /// The scheduler writes back a key of its own that has become invalid.
    fn spoil_schedule(&mut self, name: &Name, place: Option<PlacementId>) -> Verdict {
        self.schedule()?;
        let place = place.filter(|_| self.dice.percent(50));
        let key = place.as_ref().map_or(named(ROLLOUTS, name), |place| place.key(PLACEMENTS));
        let sound = self.read(key.clone());
        let text = String::from_utf8_lossy(sound.as_deref().filter(|_| place.is_none()).unwrap_or(b"{"));
        self.write(key.clone(), Some(text.replace("\"instances\":", "\"instances\":9999999").into()));
        self.schedule()?;
        // A placement that is written back counts as new, so the model has to look at it again.
        self.schedule()?;
        same(&key, self.read(key.clone()), sound)
    }

    fn spoil_service(&mut self, name: &Name) -> Verdict {
        let record = |spec| Service { desired: TargetState::Run, restarts: 0, spec }.encode();
        let (value, cause) = match self.dice.below(4) {
            0 => ("{".into(), "no record in JSON"),
            1 => (r#"{"version":2}"#.into(), "it has version 2"),
            2 => (record(default_spec("other", "serve")), "it is the spec of other"),
            _ => (record(default_spec(name, "")), "it needs a program"),
        };
        let decoded = Service::decode_as(name, &value);
        refused(&value, decoded.as_ref(), cause)?;
        self.write(named(SERVICES, name), Some(value));
        let created_at = self.records.services.get(name).map_or(self.store.view().revision(), |old| old.created_at);
        self.records.services.insert(name.clone(), Declaration { created_at, record: Err(decoded.unwrap_err()) });
        Ok(())
    }
}
