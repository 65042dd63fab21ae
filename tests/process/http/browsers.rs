//! A web page can reach the client port only where the operator has allowed it.

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::requests::get;

const PUT: &str = r#"{"key": "aw=="}"#;
const BROWSER: &str = "User-Agent: Mozilla/5.0";

#[tokio::test]
async fn by_default_no_page_can_write_or_read() {
    let member = Member::start_sole(&[]).await;
    for origin in ["Origin: http://page.test", "Origin: null", "Origin: http://localhost:3000"] {
        for line in ["POST /v3/kv/put", "OPTIONS /v3/kv/put", "GET /metrics", "POST /etcdserverpb.KV/Put"] {
            let kind = if line.contains("KV") { "Content-Type: application/grpc" } else { "Content-Type: text/plain" };
            let reply = member.http(line, &[origin, kind], PUT).await;
            assert_eq!((reply.status, reply.header("access-control-allow-origin")), (403, None));
            assert_mentions(&reply.text, &["--cors"]);
        }
    }
    assert_eq!(get(&member.client().await, "k").await, None);

    for (headers, status) in [
        (["Host: page.test:2379", BROWSER], 421),
        (["Host: 127.0.0.1.page.test", "Sec-Fetch-Site: same-origin"], 421),
        (["Host: localhost:2379", BROWSER], 200),
        (["Host: [::1]:2379", BROWSER], 200),
        (["Host: behind-a-proxy.test", "User-Agent: curl/8"], 200),
    ] {
        assert_eq!(member.http("GET /version", &headers, "").await.status, status, "{headers:?}");
    }
}

#[tokio::test]
async fn the_named_origins_and_hosts_get_in_and_no_others() {
    let flags = ["--cors=http://app.test:8080,https://shop.test:443", "--host-whitelist=db.test"];
    let member = Member::start_sole(&flags).await;
    for (origin, allowed) in [
        ("http://app.test:8080", true),
        ("https://shop.test", true),
        ("http://app.test", false),
        ("http://app.test:8080.page.test", false),
        ("http://shop.test", false),
    ] {
        for line in ["OPTIONS /v3/kv/put", "POST /v3/kv/put"] {
            let reply = member.http(line, &["Host: db.test:2379", &format!("Origin: {origin}")], PUT).await;
            let expected = if allowed { (200, Some(origin)) } else { (403, None) };
            assert_eq!((reply.status, reply.header("access-control-allow-origin")), expected, "{line} from {origin}");
        }
    }
    let unlisted = member.get("/version").await;
    assert_eq!(unlisted.status, 421);
    assert_mentions(&unlisted.text, &["127.0.0.1", "--host-whitelist"]);
}
