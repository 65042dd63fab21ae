//! The HTTP routes that flags turn on and off.

use quorate_state::methods::PUT;
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::support::requests::pair;
use crate::support::wait::eventually;

const PROFILE: &str = "/debug/pprof/profile?seconds=1";

#[tokio::test]
async fn a_metrics_port_reaches_no_data() {
    let port = Port::reserve();
    let _member = Member::start_sole(&["--enable-pprof", &format!("--listen-metrics-urls={}", port.url())]).await;
    for (line, status) in
        [("GET /metrics", 200), ("GET /livez", 200), ("POST /v3/kv/range", 404), (&format!("GET {PROFILE}"), 404)]
    {
        assert_eq!(Exchange::begin(&port, line, &[], Some("")).await.reply().await.status, status, "{line}");
    }
    let refusal = Connection::open(&port.url()).await.unwrap().call(PUT, pair("k", "")).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unimplemented);
}

#[tokio::test]
async fn what_is_off_names_its_flag() {
    let member = Member::start_sole(&["--enable-grpc-gateway=false"]).await;
    for (reply, flag) in [
        (member.post("/v3/kv/range", "").await, "--enable-grpc-gateway"),
        (member.get(PROFILE).await, "--enable-pprof"),
    ] {
        assert_eq!(reply.status, 404);
        assert_mentions(&reply.text, &[flag]);
    }
}

#[tokio::test]
async fn a_cpu_profile_names_the_busy_functions() {
    let member = Member::start_sole(&["--enable-pprof"]).await;
    assert_eq!(member.get("/debug/pprof/profile?seconds=0").await.status, 400);
    let keep_busy = async {
        loop {
            assert_eq!(member.get("/metrics").await.status, 200);
        }
    };
    let profile = eventually("a sample of the busy code", async || {
        let reply = member.get(PROFILE).await;
        assert_eq!(reply.status, 200);
        ["http::metrics", "http/metrics"].iter().any(|name| reply.text.contains(name)).then_some(reply.text)
    });
    tokio::select! {
        () = keep_busy => {}
        profile = profile => assert!(!profile.contains("perf_signal_handler"), "the sampler leaves itself out"),
    }
}
