//! A DNS server on loopback that serves only the records that a test adds.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::UdpSocket;

const HEADER_BYTES: usize = 12;
const A: u16 = 1;
const SRV: u16 = 33;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;

#[derive(Default)]
struct Zone {
    /// The name, type and data of each record.
    records: Vec<(Vec<u8>, u16, Vec<u8>)>,
    failing: Option<Vec<u8>>,
    queries: usize,
}

pub struct DnsServer {
    pub address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
}

fn encode(name: &str) -> Vec<u8> {
    name.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).chain([0]).collect()
}

impl DnsServer {
    /// Starts the server, which runs until the test's runtime ends.
    pub async fn start() -> Self {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let server = Self { address: socket.local_addr().unwrap(), zone: Arc::default() };
        let zone = server.zone.clone();
        tokio::spawn(async move {
            let mut query = [0; 1500];
            while let Ok((length, client)) = socket.recv_from(&mut query).await {
                let answer = zone.lock().answer(&query[..length]);
                socket.send_to(&answer, client).await.unwrap();
            }
        });
        server
    }

    pub fn add_service(&self, name: &str, host: &str, port: u16) {
        self.add_ranked_service(name, [0, 0], host, port);
    }

    pub fn add_ranked_service(&self, name: &str, [priority, weight]: [u16; 2], host: &str, port: u16) {
        let numbers = [priority, weight, port].map(u16::to_be_bytes).concat();
        self.zone.lock().records.push((encode(name), SRV, [numbers, encode(host)].concat()));
    }

    pub fn add_loopback_host(&self, name: &str) {
        self.zone.lock().records.push((encode(name), A, Ipv4Addr::LOCALHOST.octets().to_vec()));
    }

    pub fn fail_on(&self, name: Option<&str>) {
        self.zone.lock().failing = name.map(encode);
    }

    pub fn queries(&self) -> usize {
        self.zone.lock().queries
    }
}

impl Zone {
    fn answer(&mut self, query: &[u8]) -> Vec<u8> {
        self.queries += 1;
        // Rotate the records, so that no two members see the same order.
        self.records.rotate_left(1);
        let name_end = HEADER_BYTES + query[HEADER_BYTES..].iter().position(|&byte| byte == 0).unwrap() + 1;
        let (name, kind) = (query[HEADER_BYTES..name_end].to_ascii_lowercase(), &query[name_end..][..2]);
        let named: Vec<_> = self.records.iter().filter(|record| record.0 == name).collect();
        let found: Vec<_> = named.iter().filter(|record| record.1.to_be_bytes() == kind).collect();
        let code = match self.failing.as_ref() == Some(&name) {
            true => SERVER_FAILURE,
            false if named.is_empty() => NO_SUCH_NAME,
            false => 0,
        };
        let mut answer = [&query[..2], &[0x85, 0x80 | code, 0, 1, 0, found.len() as u8, 0, 0, 0, 0]].concat();
        answer.extend(&query[HEADER_BYTES..name_end + 4]);
        for (_, _, data) in found {
            // The question's name, the type, the class, no time to live, and the data.
            answer.extend([&[0xc0, HEADER_BYTES as u8], kind, &[0, 1, 0, 0, 0, 0, 0, data.len() as u8], data].concat());
        }
        answer
    }
}
