//! Bootstrap through a bootstrap service: members register there, and the first `size` of them found the cluster.

use super::Members;
use crate::MemberId;

/// One member's registration with the bootstrap service.
#[derive(Clone, Debug)]
pub struct Founder {
    /// The last part of the registration's key, which is the member's id in hex.
    pub id: String,
    /// `name=url`, for each of the member's peer URLs, with commas between.
    pub value: String,
}

/// What a bootstrap service holds under one token: the size of the cluster, and the registrations.
#[derive(Default)]
pub struct FounderList {
    pub size: Option<String>,
    /// The registrations, each with the revision or index at which it was created.
    pub entries: Vec<(u64, Founder)>,
}

/// What a member does after reading the list of founders.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Register,
    Wait { found: usize, size: usize },
    Found(Members),
}

/// Why a member cannot found a cluster through the bootstrap service.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the bootstrap service has no _config/size under this token; set it to the number of founders")]
    NoSize,
    #[error("the bootstrap service's _config/size is {0:?}, which is no number of members")]
    BadSize(String),
    #[error(
        "the cluster is full: {0} other members registered first; add this one with `etcdctl member add`, \
         or use a new token for a new cluster"
    )]
    Full(usize),
    #[error("{0:?} registered first with this member's name or one of its peer URLs")]
    Duplicate(String),
    #[error("a member whose name or peer URL has a comma, or whose name has an equals sign, cannot register")]
    Unwritable,
}

impl Founder {
    pub fn new(id: MemberId, name: &str, peer_urls: &[String]) -> Result<Self, Refusal> {
        let value = peer_urls.iter().map(|url| format!("{name}={url}")).collect::<Vec<_>>().join(",");
        let registration = Self { id: format!("{id:x}"), value };
        let reads_back = registration.pairs().is_some_and(|pairs| pairs.iter().all(|(read, _)| *read == name.trim()));
        if reads_back { Ok(registration) } else { Err(Refusal::Unwritable) }
    }

    /// The sorted pairs of name and URL, or `None` unless they describe exactly one member.
    fn pairs(&self) -> Option<Vec<(&str, &str)>> {
        let pairs = self.value.split(',').map(|pair| pair.split_once('=').map(|(name, url)| (name.trim(), url.trim())));
        let mut pairs: Vec<_> = pairs.collect::<Option<_>>()?;
        pairs.sort_unstable();
        pairs.iter().all(|(name, _)| *name == pairs[0].0).then_some(pairs)
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.pairs().unwrap_or_default(), other.pairs().unwrap_or_default());
        self.id == other.id || ours.iter().any(|a| theirs.iter().any(|b| a.0 == b.0 || a.1 == b.1))
    }
}

/// Decides what the member `own` does next.
/// A member that finds its own registration continues with it, so a crash after registering does no harm.
pub fn next_step(mut listing: FounderList, own: &Founder) -> Result<Step, Refusal> {
    let size = listing.size.ok_or(Refusal::NoSize)?;
    let size = size.trim().parse().ok().filter(|&size: &usize| size > 0).ok_or(Refusal::BadSize(size))?;
    listing.entries.sort_by(|a, b| (a.0, &a.1.id).cmp(&(b.0, &b.1.id)));
    let entries = || listing.entries.iter().map(|(_, registration)| registration);

    // A registration that is malformed, or lost a race for a name, does not count.
    // Otherwise it would make the token unusable for everyone.
    let mut founders = Vec::<&Founder>::new();
    for next in entries().filter(|next| next.pairs().is_some()) {
        if founders.len() < size && !founders.iter().any(|earlier| earlier.clashes_with(next)) {
            founders.push(next);
        }
    }
    if founders.iter().any(|founder| founder.pairs() == own.pairs()) {
        let pairs = founders.iter().filter_map(|founder| founder.pairs()).flatten();
        let members = pairs.map(|(name, url)| (name.to_owned(), url.to_owned())).collect();
        return Ok(if founders.len() < size {
            Step::Wait { found: founders.len(), size }
        } else {
            Step::Found(members)
        });
    }
    let rival = founders.iter().copied().find(|founder| founder.clashes_with(own));
    match rival.or_else(|| entries().find(|other| other.id == own.id && founders.len() < size)) {
        Some(rival) => Err(Refusal::Duplicate(rival.value.clone())),
        None if founders.len() == size => Err(Refusal::Full(size)),
        None => Ok(Step::Register),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `next_step`. Each registration's id is its last character. They are listed in reverse, as a service may do.
    fn step(size: Option<&str>, values: &[&str], own: &str) -> Result<Step, Refusal> {
        let entry = |value: &str| Founder { id: value[value.len() - 1..].to_owned(), value: value.to_owned() };
        let entries = values.iter().enumerate().rev().map(|(at, value)| (at as u64, entry(value))).collect();
        next_step(FounderList { size: size.map(str::to_owned), entries }, &entry(own))
    }

    fn found(members: &[(&str, &str)]) -> Result<Step, Refusal> {
        Ok(Step::Found(members.iter().map(|&(name, url)| (name.to_owned(), url.to_owned())).collect()))
    }

    #[test]
    fn the_first_to_register_found_the_cluster() {
        let all = ["c=3", "a=0,a=1", "b=2"];
        assert_eq!(step(Some("2"), &[], "c=3"), Ok(Step::Register));
        assert_eq!(step(Some("2"), &all[..1], "c=3"), Ok(Step::Wait { found: 1, size: 2 }));
        for own in ["c=3", "a=1,a=0"] {
            assert_eq!(step(Some("2\n"), &all, own), found(&[("c", "3"), ("a", "0"), ("a", "1")]));
        }
        for own in ["b=2", "d=4"] {
            assert_eq!(step(Some("2"), &all, own), Err(Refusal::Full(2)));
        }
    }

    #[test]
    fn a_duplicate_is_refused_and_takes_no_place_in_the_list() {
        let all = ["a=1", "a=2", "b=1,b=5", "junk7", "x=8,y=9", "c=3"];
        assert_eq!(step(Some("2"), &all, "a=1"), found(&[("a", "1"), ("c", "3")]));
        for own in ["a=2", "a=4", "b=1,b=5", "b=1"] {
            assert_eq!(step(Some("3"), &all, own), Err(Refusal::Duplicate("a=1".to_owned())));
        }
        assert_eq!(step(Some("3"), &all, "d=7"), Err(Refusal::Duplicate("junk7".to_owned())));
    }

    #[test]
    fn the_size_has_to_be_a_count() {
        assert_eq!(step(None, &[], "a=1"), Err(Refusal::NoSize));
        for size in ["0", "-1", "", "three"] {
            assert_eq!(step(Some(size), &[], "a=1"), Err(Refusal::BadSize(size.to_owned())));
        }
    }

    #[test]
    fn a_member_registers_only_what_reads_back() {
        let urls = ["http://a:1".to_owned(), "http://a:2".to_owned()];
        let Founder { id, value } = Founder::new(MemberId(0xab), "a", &urls).unwrap();
        assert_eq!([id, value], ["ab", "a=http://a:1,a=http://a:2"]);
        for name in ["a,b", "a=b"] {
            assert_eq!(Founder::new(MemberId(1), name, &urls).err(), Some(Refusal::Unwritable));
        }
    }
}
