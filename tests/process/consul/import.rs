//! The import's verdict when a side changes under it. Its tests against real Consul are among the interop tests.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use quorate::consul::source::Source;
use quorate_remote::Error;
use quorate_remote::consul::import::{Imported, Importer, Server};
use quorate_state::proto::consul::{HttpRequest, HttpResponse};

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::services::Terminal;

/// A member on which another client makes a request, just after the import has listed the keys for the `nth` time.
struct Disturbed<'a> {
    member: &'a Member,
    nth: usize,
    line: &'a str,
    listings: AtomicUsize,
}

impl Server for Disturbed<'_> {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, Error> {
        let is_due = request.path == "/v1/kv/" && self.listings.fetch_add(1, Relaxed) + 1 == self.nth;
        let response =
            Source { url: self.member.consul_port.url(), token: None, tls: Default::default() }.call(request).await;
        if is_due {
            assert_eq!(self.member.consul().request(self.line, "changed").await.status, 200);
        }
        response
    }
}

#[tokio::test]
async fn a_change_on_either_side_during_an_import_is_no_success() {
    let (source, target) = tokio::join!(Cluster::start_with_consul(1, &[]), Cluster::start_with_consul(1, &[]));
    let import = async |[source_nth, target_nth]: [usize; 2], line: &str, allows_stale| -> Result<Imported, String> {
        for key in ["a", "b"] {
            source[0].consul().write(&format!("/v1/kv/{key}"), "one").await;
        }
        let importer = Importer {
            source: &Disturbed { member: &source[0], nth: source_nth, line, listings: 0.into() },
            target: &Disturbed { member: &target[0], nth: target_nth, line, listings: 0.into() },
            datacenter: None,
            overwrites: true,
            merges: false,
            allows_stale,
            allows_filtered: false,
            progress: &|_, _, _| {},
        };
        importer.run().await.map_err(|error| error.to_string())
    };
    for line in ["PUT /v1/kv/a", "DELETE /v1/kv/a"] {
        assert_mentions(&import([2, 0], line, false).await.unwrap_err(), &["the key \"a\" has changed in the source"]);
        assert_mentions(&import([0, 2], line, true).await.unwrap_err(), &["the copy differs at the key \"a\""]);
        assert_eq!(import([2, 0], line, true).await.unwrap().changed.unwrap(), "the key \"a\"");
    }
    // A key that goes between its listing and its read is in neither the copy nor the source.
    let imported = import([1, 0], "DELETE /v1/kv/a", false).await.unwrap();
    assert_eq!((imported.keys, imported.deleted_keys, imported.changed), (1, 1, None));
    assert_eq!(target[0].consul().read("/v1/kv/?keys").await, serde_json::json!(["b"]));
}

/// Regression: the cluster's own port passed for the source, and the import said that it had copied and verified all.
#[tokio::test]
async fn the_cluster_itself_is_no_source_and_an_unknown_datacenter_is_named() {
    let (cluster, other) = tokio::join!(Cluster::start_with_consul(1, &[]), Cluster::start_with_consul(1, &[]));
    let terminal = Terminal::at(&[&cluster[0]]);
    let refusal = terminal.refusal(&format!("consul import {}", cluster[0].consul_port.url())).await;
    assert_mentions(&refusal, &["this cluster's own port"]);
    let refusal = terminal.refusal(&format!("consul import {} --datacenter dc11", other[0].consul_port.url())).await;
    assert_mentions(&refusal, &["no datacenter dc11; it has dc1"]);
}
