//! Checks which members a gateway tries for each connection, as they go down and come back.

use std::time::Duration;

use quorate_log::url::Url;
use quorate_state::gateway::{Endpoint, Endpoints};

use crate::check::expect::require;
use crate::dice::Dice;

const RETRY_DELAY: Duration = Duration::from_secs(4);

pub fn check(dice: &mut Dice) -> Result<(), String> {
    let has_weights = dice.percent(50);
    let endpoint = |port| Endpoint {
        url: Url::http("member", port),
        priority: dice.pick(&[1, 1, 2]),
        weight: if has_weights { dice.pick(&[0, 1, 2]) } else { 0 },
    };
    let all = Vec::from_iter((0..4).map(endpoint));
    check_shares(&all)?;
    let (mut endpoints, mut now) = (Endpoints::new(all.clone(), RETRY_DELAY), Duration::ZERO);
    // When each member that is down was last tried.
    let mut down_since = [None::<Duration>; 4];
    for _ in 0..40 {
        now += Duration::from_secs(dice.within(0..3));
        let mut tried = Vec::new();
        while let Some(chosen) = endpoints.choose(&tried, now, || dice.roll()) {
            let rank = |at: usize| (down_since[at].is_some_and(|since| now - since < RETRY_DELAY), all[at].priority);
            let best = (0..4).filter(|at| !tried.contains(at)).map(rank).min();
            require!(!tried.contains(&chosen) && Some(rank(chosen)) == best, "a gateway passed over a better member");
            tried.push(chosen);
            down_since[chosen] = down_since[chosen].and(Some(now));
            // Some attempts are still under way when the next client comes.
            if dice.percent(20) {
                break;
            }
            let (is_up, was_up) = (dice.percent(50), down_since[chosen].is_none());
            let has_changed = endpoints.handle_outcome(chosen, is_up, now);
            require!((has_changed, endpoints.is_up(chosen)) == (is_up != was_up, is_up), "a member's health is wrong");
            down_since[chosen] = (!is_up).then_some(now);
            if is_up {
                break;
            }
        }
        let has_next = endpoints.choose(&[0, 1, 2, 3], now, || 0).is_some();
        require!(!has_next && !tried.is_empty(), "a gateway tries too few or too many members");
    }
    Ok(())
}

/// Checks that the members of the best priority share connections by weight, or in turn if they have none.
fn check_shares(all: &[Endpoint]) -> Result<(), String> {
    let best = all.iter().map(|each| each.priority).min();
    // A weight of zero has a hundredth of the chance of a weight of one.
    let share = |each: &Endpoint| if Some(each.priority) == best { (100 * u64::from(each.weight)).max(1) } else { 0 };
    let shares = Vec::from_iter(all.iter().map(share));
    let (mut endpoints, mut counts) = (Endpoints::new(all.to_vec(), RETRY_DELAY), vec![0; all.len()]);
    let is_in_turn = shares.iter().all(|&share| share <= 1);
    for number in 0..shares.iter().sum() {
        let chosen = endpoints.choose(&[], Duration::ZERO, || if is_in_turn { 0 } else { number });
        counts[chosen.ok_or("a gateway tries no member")?] += 1;
    }
    require!(counts == shares, "a gateway shares connections as {counts:?}, and not {shares:?}");
    // Weighted choices follow the random number, so that one member does not get a long run of connections.
    let [first, second] = [(); 2].map(|()| endpoints.choose(&[], Duration::ZERO, || u64::from(u32::MAX)));
    let drawn = u64::from(u32::MAX) % shares.iter().sum::<u64>();
    let expected = (0..all.len()).find(|&at| drawn < shares[..=at].iter().sum());
    require!(is_in_turn || (first, second) == (expected, expected), "a gateway's weighted choice is not random");
    Ok(())
}
