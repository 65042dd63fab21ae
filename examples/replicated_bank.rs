//! A custom state machine, a bank, on three replicas. A test runs the same bank under simulated faults.
//!
//! ```sh
//! cargo run --example replicated_bank    # run it twice: the balances are kept
//! cargo test --example replicated_bank
//! ```

use std::error::Error;

use quorate::embed::{Replica, ReplicaBuilder, StateMachine};

const ACCOUNTS: usize = 4;
const OPENING_BALANCE: u64 = 100;
const FOUNDERS: [(&str, &str); 3] =
    [("a", "http://127.0.0.1:7001"), ("b", "http://127.0.0.1:7002"), ("c", "http://127.0.0.1:7003")];

#[derive(Debug, PartialEq)]
struct Bank {
    balances: [u64; ACCOUNTS],
}

impl Default for Bank {
    fn default() -> Self {
        Self { balances: [OPENING_BALANCE; ACCOUNTS] }
    }
}

/// Encodes a command. Any encoding works for commands and snapshots, as long as later versions can still read it.
fn transfer(from: u8, to: u8, amount: u8) -> Vec<u8> {
    vec![from, to, amount]
}

impl StateMachine for Bank {
    const NAME: &'static str = "bank";

    /// The payer's remaining balance, or why the transfer was refused.
    type Output = Result<u64, &'static str>;

    fn apply(&mut self, command: &[u8]) -> Self::Output {
        let &[from, to, amount] = command else { return Err("that is no transfer") };
        let [payer, payee] = self.balances.get_disjoint_mut([from, to].map(usize::from)).or(Err("no such accounts"))?;
        *payer = payer.checked_sub(amount.into()).ok_or("not enough money")?;
        *payee += u64::from(amount);
        Ok(*payer)
    }

    fn snapshot(&self) -> Vec<u8> {
        self.balances.iter().flat_map(|balance| balance.to_le_bytes()).collect()
    }

    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let balances: [[u8; 8]; ACCOUNTS] = snapshot.as_chunks().0.try_into()?;
        Ok(Self { balances: balances.map(u64::from_le_bytes) })
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // In production, each replica is a separate process on its own machine.
    let mut replicas: Vec<Replica<Bank>> = Vec::new();
    for (name, _) in FOUNDERS {
        replicas.push(ReplicaBuilder::new(name, format!("quorate-bank/{name}")).founders(FOUNDERS).start()?);
    }
    for replica in &replicas {
        replica.ready().await?;
    }
    println!("a transfer through a: {:?}", replicas[0].propose(transfer(0, 1, 30)).await?);

    replicas[0].stop();
    replicas[0].stopped().await?;
    println!("with a stopped, one through b: {:?}", replicas[1].propose(transfer(1, 2, 10)).await?);
    println!("the balances on c: {:?}", replicas[2].read(|bank| bank.balances).await?);

    for replica in &replicas[1..] {
        replica.stop();
        replica.stopped().await?;
    }
    Ok(())
}

/// Runs the bank in the simulator. This needs `quorate-sim` among the dev-dependencies, and `--cfg madsim`.
#[test]
fn money_is_neither_made_nor_lost() -> Result<(), quorate_sim::Failure> {
    quorate_sim::Simulation::<Bank>::new(|dice| {
        transfer(dice.below(5) as u8, dice.below(5) as u8, dice.below(80) as u8)
    })
    .invariant("the total stays", |bank| bank.balances.iter().sum::<u64>() == OPENING_BALANCE * ACCOUNTS as u64)
    .run(0..5)
}
