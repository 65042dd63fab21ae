//! Runs a whole Quorate member inside a program, and adds the program's own HTTP route to the client port.
//!
//! ```sh
//! cargo run --example embedded_member    # it takes the flags of `quorate`
//! curl http://127.0.0.1:2379/hello/world
//! ```

use std::error::Error;

use quorate::embed::bytes::Bytes;
use quorate::embed::{Member, http};

async fn greet(request: http::Request<Bytes>) -> http::Response<Bytes> {
    let name = request.uri().path().strip_prefix("/hello/").unwrap_or("stranger");
    let mut response = http::Response::new(format!("Hello, {name}!\n").into());
    response.headers_mut().insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("text/plain"));
    response
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let member = Member::builder(std::env::args_os().skip(1)).route("/hello", greet).start().await?;
    member.ready().await?;
    println!("The member serves. Ctrl-C stops it.");
    tokio::select! {
        // The member stopped by itself, after a fault or because it was removed from its cluster.
        outcome = member.stopped() => outcome?,
        _ = tokio::signal::ctrl_c() => member.stop(),
    }
    Ok(member.stopped().await?)
}
