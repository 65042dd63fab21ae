//! A hand-written HTTP/1.1 client, so that tests choose every byte and see every chunk.

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::cluster::Member;
use super::ports::Port;
use super::wait::in_time;

/// One request and its response, on a connection of their own.
pub struct Exchange {
    socket: BufReader<TcpStream>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// The response headers, with their names in lower case.
    headers: Vec<(String, String)>,
    pub text: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl Exchange {
    /// Sends a request. `line` is the method and the path. Without a `body`, the caller sends the body in chunks.
    pub async fn begin(port: &Port, line: &str, headers: &[&str], body: Option<&str>) -> Self {
        let address = port.address().to_string();
        let mut head = vec![format!("{line} HTTP/1.1")];
        head.extend(headers.iter().all(|header| !header.starts_with("Host:")).then(|| format!("Host: {address}")));
        head.extend(headers.iter().map(ToString::to_string));
        head.push(body.map_or("Transfer-Encoding: chunked".into(), |body| format!("Content-Length: {}", body.len())));
        let mut exchange = Self { socket: BufReader::new(TcpStream::connect(address).await.unwrap()) };
        exchange.write(&format!("{}\r\n\r\n{}", head.join("\r\n"), body.unwrap_or_default())).await;
        exchange
    }

    /// Sends one chunk of the request body. An empty chunk ends the body.
    pub async fn send_chunk(&mut self, chunk: &str) {
        self.write(&format!("{:x}\r\n{chunk}\r\n", chunk.len())).await;
    }

    /// Reads the status and the headers only.
    pub async fn head(&mut self) -> Reply {
        let status = self.line().await.split(' ').nth(1).expect("a status line").parse().unwrap();
        let mut headers = Vec::new();
        while let Some((name, value)) = self.line().await.split_once(':') {
            headers.push((name.to_lowercase(), value.trim().to_owned()));
        }
        Reply { status, headers, text: String::new() }
    }

    pub async fn chunk(&mut self) -> Option<String> {
        let length = usize::from_str_radix(&self.line().await, 16).unwrap();
        let chunk = self.read(length).await;
        assert_eq!(self.line().await, "");
        (length > 0).then_some(chunk)
    }

    pub async fn reply(mut self) -> Reply {
        let mut reply = self.head().await;
        match reply.header("content-length") {
            Some(length) => reply.text = self.read(length.parse().unwrap()).await,
            None if reply.status == 204 => {}
            None => {
                while let Some(chunk) = self.chunk().await {
                    reply.text += &chunk;
                }
            }
        }
        reply
    }

    async fn write(&mut self, text: &str) {
        in_time("a request to be taken", self.socket.write_all(text.as_bytes())).await.unwrap();
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        in_time("a line of a response", self.socket.read_line(&mut line)).await.unwrap();
        line.trim_end().to_owned()
    }

    async fn read(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        in_time("the body of a response", self.socket.read_exact(&mut bytes)).await.unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Member {
    pub async fn http(&self, line: &str, headers: &[&str], body: &str) -> Reply {
        Exchange::begin(&self.client_port, line, headers, Some(body)).await.reply().await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.http(&format!("GET {path}"), &[], "").await
    }

    pub async fn post(&self, path: &str, body: &str) -> Reply {
        self.http(&format!("POST {path}"), &[], body).await
    }
}
