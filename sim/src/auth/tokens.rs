//! Checks a member's table of simple tokens: when a token expires, and which are dropped once the table is full.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_state::auth::tokens::{TokenDigest, Tokens, digest};
use quorate_state::proto::store::{Identity, Login};

use crate::check::expect::same;
use crate::dice::Dice;

/// The documented limit. A login beyond it drops the least recently used quarter.
const TOKENS_MAX: u64 = 1 << 16;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    check_expiry(dice)?;
    // Filling the table takes long.
    if dice.percent(6) { check_flood(dice) } else { Ok(()) }
}

fn log_in(tokens: &mut Tokens, digest: TokenDigest, identity: Identity, issued_at_ms: u64) {
    tokens.insert(&Login { token_digest: digest.to_vec().into(), identity: Some(identity), issued_at_ms });
}

fn check_expiry(dice: &mut Dice) -> Result<(), String> {
    let (mut tokens, mut used_at_ms, ttl_ms) = (Tokens::default(), BTreeMap::new(), dice.within(3..12));
    for now_ms in 0..150 {
        let user = dice.pick(&["ann", "bob", "eve"]);
        let identity = Identity::by_token(user.to_owned(), 1);
        if dice.percent(15) {
            log_in(&mut tokens, digest(user), identity, now_ms);
            used_at_ms.insert(user, now_ms);
            continue;
        }
        let expected = used_at_ms.get_mut(user).map(|used_at_ms| {
            if now_ms > *used_at_ms + ttl_ms {
                return Identity::bad_token();
            }
            *used_at_ms = now_ms;
            identity
        });
        let [now, ttl] = [now_ms, ttl_ms].map(Duration::from_millis);
        same("a token's identity", tokens.validate_and_renew(&digest(user), now, ttl), expected)?;
    }
    Ok(())
}

fn check_flood(dice: &mut Dice) -> Result<(), String> {
    let digest_of = |number: u64| std::array::from_fn(|at| number.to_be_bytes()[at % 8]);
    let is_known = |tokens: &mut Tokens, number| {
        tokens.validate_and_renew(&digest_of(number), Duration::from_millis(TOKENS_MAX), Duration::MAX).is_some()
    };
    let (mut tokens, in_use) = (Tokens::default(), dice.within(1..TOKENS_MAX / 4));
    (0..TOKENS_MAX).for_each(|number| log_in(&mut tokens, digest_of(number), Identity::default(), number));
    same("whether a full table knows an old token", is_known(&mut tokens, in_use), true)?;
    log_in(&mut tokens, digest_of(TOKENS_MAX), Identity::default(), TOKENS_MAX);
    let known = [0, in_use, TOKENS_MAX / 4, TOKENS_MAX / 4 + 1, TOKENS_MAX].map(|number| is_known(&mut tokens, number));
    same("which tokens are known after a flood", known, [false, true, false, true, true])
}
