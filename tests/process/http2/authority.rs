//! etcd's Go client 3.5.0 names its endpoints in `:authority`, and other gRPC clients put a socket's path there.
//! Regression: each of their calls ended in PROTOCOL_ERROR.

use quorate_host::tls::Connector;
use quorate_rt::Socket;
use quorate_state::methods::RANGE;
use tokio::net::TcpStream;

use super::frames::*;
use super::{framed, member_and_proxy};
use crate::support::cluster::Member;
use crate::support::requests::{key, put};
use crate::tls::pki::Pki;
use crate::tls::start_secure;

const WHOLE: usize = 16 << 10;
const GO_CLIENT: &str = "#initially=[http://127.0.0.1:2379;http://127.0.0.1:22379]";

fn huffman(code: &[u8]) -> Vec<u8> {
    [&[0x80 | code.len() as u8], code].concat()
}

fn spellings() -> Vec<Vec<u8>> {
    let long = "http://10.0.0.1:2379;".repeat(2000);
    let values = [GO_CLIENT, "", "/run/etcd.sock", "run%2Fetcd.sock", "a:1,b:2", "::1:2379", "étcd", "a b", &long];
    let mut spellings: Vec<_> = values.map(|value| field(":authority", value)).into();
    // These are the Huffman codes of `:authority` and `/run/etcd.sock`.
    let name = huffman(b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f");
    let path = huffman(b"\x62\xcb\x6a\x60\xa9\x24\x8b\xa0\xe4\xeb");
    spellings.extend([
        field(":authority", b"\xff\xfe"),
        Vec::new(),
        vec![0x81],
        [&[0x11], &path[..]].concat(),
        [&[0x41], &path[..]].concat(),
        vec![0xbe],
        [&[0x40], &name[..], &path].concat(),
        [&[0x0f, 62 - 15], &text(GO_CLIENT.as_bytes())[..]].concat(),
        vec![0x41, 0],
    ]);
    spellings
}

async fn assert_takes_any_authority(mut wire: RawConnection, request: &[u8]) {
    for piece_bytes in [WHOLE, 1, 7] {
        for authority in spellings() {
            let response = wire.call(&call_head(RANGE.path, &authority), piece_bytes, request).await;
            assert!(response.len() > 5, "no answer for {}", authority.escape_ascii());
        }
    }
    // Send a request with padding and a priority, one byte at a time.
    let (stream, head) = (wire.new_stream(), call_head(RANGE.path, &field(":authority", GO_CLIENT)));
    let headers = frame(HEADERS, END_HEADERS | 0x8 | 0x20, stream, &[&[3, 0, 0, 0, 0, 9], &head[..], &[0; 3]].concat());
    for byte in [headers, frame(DATA, END_STREAM, stream, request)].concat() {
        wire.write(&[byte]).await;
    }
    assert!(wire.response(stream).await.len() > 5);
}

#[tokio::test]
async fn any_authority_is_taken_however_it_is_spelled() {
    for server in &member_and_proxy(&[]).await {
        assert_takes_any_authority(RawConnection::to(server).await, &framed(&key("any"))).await;
    }
}

#[tokio::test]
async fn any_authority_is_taken_under_tls() {
    let pki = Pki::new();
    let member = start_secure(pki.flags("", &pki.issue("server"))).await;
    let socket: Socket = Box::new(TcpStream::connect(member.client_port.address()).await.unwrap());
    let connector = Connector::new(pki.client(Some(pki.issue("app")))).unwrap();
    let wire = RawConnection::over(connector.connect("127.0.0.1", socket).await.unwrap()).await;
    assert_takes_any_authority(wire, &framed(&key("any"))).await;
}

/// The refusal of a foreign origin quotes that origin, which shows how the server decoded each HPACK index.
#[tokio::test]
async fn other_fields_keep_their_meaning_while_authorities_enter_and_leave_the_table() {
    let member = Member::start_sole(&[]).await;
    let (mut wire, mut table) = (RawConnection::to(&member).await, Table::default());
    for number in 0..1500_usize {
        let authority = match number * number % 13 {
            0 | 1 => String::new(),
            3 => "127.0.0.1:2379".to_owned(),
            4 if number % 100 == 2 => "/".repeat(5000),
            _ => format!("/{}", number % 29),
        };
        let origin = format!("http://{}", "a".repeat(number * 7 % 31 + 1));
        let fields =
            [(":method", "GET"), (":authority", &authority), (":scheme", "http"), (":path", "/"), ("origin", &origin)];
        let head: Vec<u8> = fields.iter().flat_map(|(name, value)| table.field(name, value)).collect();
        let response = String::from_utf8(wire.call(&head, WHOLE, b"").await).unwrap();
        // A browser's request for no known host is refused before its origin is looked at.
        let expected = if authority.starts_with('1') { format!("origin {origin:?}") } else { "host \"\"".to_owned() };
        assert!(response.contains(&expected), "request {number}: {response}");
    }
}

#[tokio::test]
async fn a_strange_authority_lets_no_web_page_in() {
    let servers = member_and_proxy(&[]).await;
    put(&servers[0].client().await, "secret", "the value").await;
    let as_text = |body: Vec<u8>| String::from_utf8_lossy(&body).into_owned();
    for server in &servers {
        let mut wire = RawConnection::to(server).await;
        for (authority, origin) in
            [(GO_CLIENT, "http://page.test"), ("", "http://"), ("localhost/", "http://localhost/")]
        {
            let head = [call_head(RANGE.path, &field(":authority", authority)), field("origin", origin)].concat();
            let response = as_text(wire.call(&head, WHOLE, &framed(&key("secret"))).await);
            assert!(response.starts_with("quorate: ") && !response.contains("the value"), "{response}");
        }
        // The two hosts are the Huffman codes of `localhost:2379` and `www.example.com`.
        let local = &b"\xa0\xe4\x1d\x13\x9d\x09\xb8\x26\x5d\x7f"[..];
        for (host, is_let_in) in [(local, true), (b"\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff", false)] {
            let first = [field(":method", "GET"), field(":scheme", "http"), vec![0x41], huffman(host)];
            let head = [first.concat(), field(":path", "/health"), field("user-agent", "Mozilla/5.0")].concat();
            let response = as_text(wire.call(&head, WHOLE, b"").await);
            assert_eq!(response.contains("\"health\""), is_let_in, "{response}");
        }
    }
}
