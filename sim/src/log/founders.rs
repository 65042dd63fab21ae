//! Draws what a bootstrap service holds, with rivals and junk, and checks what a founding member makes of it.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_log::MemberId;
use quorate_log::bootstrap::Members;
use quorate_log::bootstrap::founder_list::{Founder, FounderList, Refusal, Step, next_step};
use quorate_log::bootstrap::search::{FounderSearch, LookupError, Next};
use quorate_log::membership::{InitialCluster, is_well_formed};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

#[derive(Clone, Debug)]
struct Candidate {
    id: u64,
    name: String,
    urls: BTreeSet<String>,
    is_junk: bool,
}

impl Candidate {
    fn draw(id: u64, dice: &mut Dice) -> Self {
        let urls = (0..dice.pick(&[1, 1, 2])).map(|_| format!("http://host:{}", dice.below(12))).collect();
        Self { id, name: format!("m{}", dice.below(8)), urls, is_junk: false }
    }

    fn registration(&self) -> Founder {
        let urls = Vec::from_iter(self.urls.iter().rev().cloned());
        let mut founder = Founder::new(MemberId(self.id), &self.name, &urls).expect("the name is plain");
        if self.is_junk {
            founder.value += [",junk", ",second=http://host:99"][self.id as usize % 2];
        }
        founder
    }

    fn is_rival_of(&self, other: &Self) -> bool {
        self.id == other.id || self.name == other.name || !self.urls.is_disjoint(&other.urls)
    }
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..40).try_for_each(|_| check_list(dice))?;
    let (name, url) = dice.pick(&[("a,b", "http://a:1"), ("a=b", "http://a:1"), ("a", "unix://a,b")]);
    let refusal = Founder::new(MemberId(1), name, &[url.to_owned()]).err();
    same(("a registration", name, url), refusal, Some(Refusal::Unwritable))?;
    check_pauses(dice)
}

fn check_list(dice: &mut Dice) -> Result<(), String> {
    let (size, count) = (dice.below(4), dice.within(0..6));
    // Ids fall, so that their order is not that of the registrations.
    let listed =
        Vec::from_iter((0..count).map(|at| Candidate { is_junk: dice.percent(15), ..Candidate::draw(9 - at, dice) }));
    let stranger = Candidate::draw(dice.within(1..10), dice);
    let own = listed.get(dice.below(8)).filter(|own| !own.is_junk).unwrap_or(&stranger);

    let (mut founders, mut eligible) = (Vec::new(), Vec::from_iter(listed.iter().filter(|it| !it.is_junk)));
    while let Some(&first) = eligible.first().filter(|_| founders.len() < size) {
        founders.push(first);
        eligible.retain(|later| !later.is_rival_of(first));
    }
    let members =
        Members::from_iter(founders.iter().flat_map(|it| it.urls.iter().map(|url| (it.name.clone(), url.clone()))));
    let has_place = founders.iter().any(|it| (&it.name, &it.urls) == (&own.name, &own.urls));
    let duplicate = |rival: &Candidate| Err(Refusal::Duplicate(rival.registration().value));
    let expected = match (has_place, founders.iter().find(|it| it.is_rival_of(own)), founders.len() == size) {
        _ if size == 0 => Err(Refusal::BadSize("0".to_owned())),
        (true, _, true) => check_ids(&members, dice).map(|()| Ok(Step::Found(members)))?,
        (true, _, false) => Ok(Step::Wait { found: founders.len(), size }),
        (false, Some(rival), _) => duplicate(rival),
        (false, None, true) => Err(Refusal::Full(size)),
        (false, None, false) => listed.iter().find(|it| it.id == own.id).map_or(Ok(Step::Register), duplicate),
    };
    let mut entries = Vec::from_iter((1..).zip(listed.iter().map(Candidate::registration)));
    dice.shuffle(&mut entries);
    let list = FounderList { size: Some(size.to_string()), entries };
    same(("the next step", own, &listed), next_step(list, &own.registration()), expected)
}

/// Ids follow from the token and the URLs, and not from names or their order.
fn check_ids(members: &Members, dice: &mut Dice) -> Result<(), String> {
    let found = |token, members: Members| InitialCluster::new(token, members).map_err(|shared| shared.to_string());
    let mut renamed = Members::from_iter(members.iter().map(|(name, url)| (format!("{name}x"), url.clone())));
    renamed.push(dice.pick(&renamed));
    dice.shuffle(&mut renamed);
    let (ours, theirs, other) = (found("a", members.clone())?, found("a", renamed)?, found("b", members.clone())?);
    same(
        "the cluster by other names",
        (theirs.cluster_id(), theirs.membership()),
        (ours.cluster_id(), ours.membership()),
    )?;
    ensure(is_well_formed(&ours.membership()), "the first membership is malformed")?;
    ensure(ours.cluster_id() != other.cluster_id(), "two tokens give one cluster id")?;
    let intruder = ("intruder".to_owned(), dice.pick(members).1);
    ensure(found("a", [&members[..], &[intruder]].concat()).is_err(), "two members share a URL")
}

/// A member pauses for half a second before it repeats a step, and for twice as long after each failure, up to 16 s.
fn check_pauses(dice: &mut Dice) -> Result<(), String> {
    let (own, half_second) = (Candidate::draw(1, dice).registration(), Duration::from_millis(500));
    let (mut search, mut was_listed) = (FounderSearch::new(own.clone()), None);
    for _ in 0..8 {
        for failures in 0..dice.within(0..9) {
            let after = half_second * (1 << failures.min(5));
            let error = LookupError::Temporary(String::new());
            match dice.percent(50) {
                true => same("the step after a failed list", search.handle_list(Err(error)), Ok(Next::List { after }))?,
                false => same("a retry", search.handle_registered(Err(error)), Ok(Next::Register { after }))?,
            }
        }
        if dice.percent(30) {
            same(
                "the step after registering",
                search.handle_registered(Ok(())),
                Ok(Next::List { after: Duration::ZERO }),
            )?;
            continue;
        }
        let is_listed = dice.percent(50);
        let list =
            FounderList { size: Some("3".to_owned()), entries: Vec::from_iter(is_listed.then(|| (1, own.clone()))) };
        let after = half_second * u32::from(was_listed.replace(is_listed) == Some(is_listed));
        let expected = if is_listed { Next::List { after } } else { Next::Register { after } };
        same("the step after a list", search.handle_list(Ok(list)), Ok(expected))?;
        same("the progress", search.progress(), is_listed.then_some((1, 3)))?;
    }
    same("the end", search.handle_list(Err(LookupError::Permanent("refused".to_owned()))), Err("refused".to_owned()))
}
