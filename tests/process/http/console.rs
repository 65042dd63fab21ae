//! The web console's files, and the origin that they may post from. The interop suite drives it in a browser.

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::http::Exchange;

#[tokio::test]
async fn only_a_page_from_this_port_may_post() {
    let member = Member::start_sole(&[]).await;
    let page = member.get("/ui/").await;
    assert_mentions(page.header("content-security-policy").unwrap(), &["default-src 'none'", "frame-ancestors 'none'"]);
    assert_eq!(
        [page.status, member.get("/ui").await.status, member.get("/ui/../build.rs").await.status],
        [200, 307, 404]
    );

    let own = member.client_port.address();
    for (origin, status) in
        [(format!("http://{own}"), 200), (format!("https://{own}"), 403), ("http://127.0.0.1:1".into(), 403)]
    {
        let headers = [format!("Host: {own}"), format!("Origin: {origin}")];
        let headers = headers.each_ref().map(String::as_str);
        let post = Exchange::begin(&member.client_port, "POST /v3/cluster/overview", &headers, Some("{}"));
        assert_eq!(post.await.reply().await.status, status, "{origin}");
    }
}

/// With `--host-whitelist=*`, any host name reaches the port, as it does on a port that is not on loopback.
#[tokio::test]
async fn a_name_that_a_stranger_has_pointed_here_is_not_the_consoles() {
    for (flag, status) in [("--host-whitelist=*", 403), ("--host-whitelist=quorate.example", 200)] {
        let member = Member::start_sole(&[flag]).await;
        let headers = ["Host: quorate.example", "Origin: http://quorate.example"];
        let post = Exchange::begin(&member.client_port, "POST /v3/cluster/overview", &headers, Some("{}"));
        assert_eq!(post.await.reply().await.status, status, "{flag}");
    }
    assert_eq!(Member::start_sole(&["--enable-console=false"]).await.get("/ui/").await.status, 404);
}
