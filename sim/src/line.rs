//! One program's own way to the cluster, which can be cut while others go on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use quorate::core::url::Url;
use quorate::engine::signal::Signal;
use quorate::engine::task::{unless, within};
use quorate::remote::link::{Failure, Head, Link, Responses};
use quorate::remote::{Client, Owned, Settings};

use crate::cluster::hosts;
use crate::cluster::link::{SimLink, client_url};
use crate::env::runtime::{Sim, dice};

/// Once it is set, each program keeps what it has.
pub type Calm = Arc<Signal<bool>>;

/// Never resolves once all is calm.
pub async fn rest(is_calm: &Calm, typical_ms: u64) {
    if within::<Sim, _>(dice(|dice| dice.millis(1..2 * typical_ms)), is_calm.wait_until(|&calm| calm)).await.is_some() {
        std::future::pending().await
    }
}

pub struct Line {
    pub client: Client<Sim>,
    is_cut: Arc<Signal<bool>>,
    _failing: Owned,
}

impl Line {
    /// It fails now and then, until all is calm.
    pub fn open(is_calm: &Calm) -> Self {
        let (mut servers, is_cut) = (Vec::from_iter(hosts().map(client_url)), Arc::<Signal<bool>>::default());
        dice(|dice| dice.shuffle(&mut servers));
        let settings =
            Settings { timeout: Duration::from_secs(dice(|dice| dice.pick(&[2, 6]))), ..Settings::default() };
        let client = Client::new(Arc::new(Cuttable(is_cut.clone())), servers, settings).expect("there are hosts");
        let (is_calm, cut) = (is_calm.clone(), is_cut.clone());
        let failing = Owned::spawn::<Sim>(async move {
            loop {
                rest(&is_calm, 10_000).await;
                cut.update(|cut| *cut = true);
                within::<Sim, _>(dice(|dice| dice.millis(1..5000)), is_calm.wait_until(|&calm| calm)).await;
                cut.update(|cut| *cut = false);
            }
        });
        Self { client, is_cut, _failing: failing }
    }

    /// To the cluster, the program has died.
    pub fn cut_for_good(self) {
        self.is_cut.update(|cut| *cut = true);
    }
}

struct Cuttable(Arc<Signal<bool>>);

impl Link for Cuttable {
    fn call(&self, server: &Url, head: Head, requests: BoxStream<'static, Bytes>) -> Responses {
        if self.0.get() {
            return stream::iter([Err(Failure::NotSent("the network is unreachable".to_owned()))]).boxed();
        }
        let call = (SimLink.call(server, head, requests), self.0.clone());
        let responses = stream::try_unfold(call, |(mut responses, is_cut)| async move {
            let next = unless(is_cut.wait_until(|&cut| cut), responses.next()).await;
            let response = next.ok_or_else(|| Failure::Broken("the network is unreachable".to_owned()))?.transpose()?;
            Ok(response.map(|response| (response, (responses, is_cut))))
        });
        responses.boxed()
    }
}
