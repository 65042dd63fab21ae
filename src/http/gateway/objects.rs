//! Cuts a request body into JSON objects as it arrives, wherever its chunks happen to end.

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use quorate_host::listener::{RequestBody, RequestStalled};
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::reservation::Direction;
use tonic::Status;

use crate::grpc::status_of;

/// Reads the JSON objects of a request body, one at a time.
pub struct Objects {
    body: RequestBody,
    unread: Bytes,
    object_bytes_max: usize,
    pub node: Node<Tokio>,
}

/// Finds where a JSON object ends, and leaves validation to the parser.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    fn ends_at(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = byte == b'\\',
            b'{' => self.depth += 1,
            b'}' => self.depth -= 1,
            _ => {}
        }
        self.depth == 0
    }
}

/// Estimates the number of values in a JSON object. Returns `None` above `values_max`, or for a list above `list_max`.
pub fn count_values(json: &[u8], values_max: usize, list_max: usize) -> Option<usize> {
    // `lists` holds, for each open list, the object depth at which it began and its length.
    let (mut scanner, mut lists, mut values) = (Scanner::default(), Vec::new(), 0);
    for &byte in json {
        scanner.ends_at(byte);
        match byte {
            _ if scanner.in_string => continue,
            b'[' => lists.push((scanner.depth, 1)),
            b']' => _ = lists.pop(),
            b',' => lists.last_mut().filter(|list| list.0 == scanner.depth).into_iter().for_each(|list| list.1 += 1),
            b'{' => {}
            _ => continue,
        }
        values += usize::from(byte != b']');
        if values > values_max || lists.last().is_some_and(|list| list.1 > list_max) {
            return None;
        }
    }
    Some(values)
}

impl Objects {
    pub fn new(body: RequestBody, object_bytes_max: usize, node: Node<Tokio>) -> Self {
        Self { body, unread: Bytes::new(), object_bytes_max, node }
    }

    /// Reads the body's only object. An empty body stands for an empty object.
    pub async fn only(mut self) -> Result<Bytes, Status> {
        let Some(object) = self.next().await? else { return Ok(Bytes::from_static(b"{}")) };
        if self.skip_blanks().await? { Err(invalid("the body goes on after its JSON object")) } else { Ok(object) }
    }

    /// Reads a stream's next object. The client may be silent for any time before the object, though not within it.
    pub async fn next_of_stream(&mut self) -> Result<Option<Bytes>, Status> {
        while let Err(error) = self.skip_blanks().await {
            if !RequestStalled::caused(&error) {
                return Err(error);
            }
        }
        self.next()
            .await
            .map_err(|error| if RequestStalled::caused(&error) { RequestStalled::refusal() } else { error })
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        if !self.skip_blanks().await? {
            return Ok(None);
        }
        if self.unread[0] != b'{' {
            return Err(invalid("a request must be a JSON object"));
        }
        let (mut object, mut scanner) = (BytesMut::new(), Scanner::default());
        let mut reservation = self.node.reservation(Direction::Arriving);
        while self.fill().await? {
            let end = self.unread.iter().position(|&byte| scanner.ends_at(byte));
            let piece = self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1));
            if object.len() + piece.len() > self.object_bytes_max {
                return Err(self.too_large());
            }
            object.extend_from_slice(&piece);
            if end.is_some() {
                return Ok(Some(reservation.around(object)));
            }
            reservation.grow_to(object.capacity()).map_err(status_of)?;
        }
        Err(invalid("the body ends in the middle of a JSON object"))
    }

    /// Skips whitespace, and returns whether anything follows it.
    async fn skip_blanks(&mut self) -> Result<bool, Status> {
        let mut skipped = 0;
        while self.fill().await? {
            let blanks = self.unread.len() - self.unread.trim_ascii_start().len();
            self.unread.advance(blanks);
            skipped += blanks;
            if skipped > self.object_bytes_max {
                return Err(self.too_large());
            } else if !self.unread.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Refills `unread` if it is empty, and returns whether there is anything left to read.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.unread = frame?.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    fn too_large(&self) -> Status {
        let limit = self.object_bytes_max;
        Status::resource_exhausted(format!(
            "quorate: the request is over {limit} bytes of JSON; see --max-request-bytes"
        ))
    }
}

fn invalid(cause: &str) -> Status {
    Status::invalid_argument(format!("quorate: {cause}"))
}
