//! `quorate service logs`.

use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use quorate::flags::Failure;
use quorate::grpc::schema::to_json;
use quorate_rt::task::unless;
use quorate_state::methods;
use quorate_state::proto::own::{LogsRequest, LogsResponse, ServicesRequest};

use super::{Client, plain};
use crate::cli::output::Output;
use crate::cli::process;

pub async fn print(client: &Client, output: Output, request: LogsRequest) -> Result<(), Failure> {
    // Read the service first: that gives the usual errors, and leaves the client on a member that works.
    client.read(methods::SERVICES, ServicesRequest { name: request.name.clone() }).await.map_err(plain)?;
    let mut pieces =
        client.route().await?.open(methods::LOGS.path, stream::iter([request.encode_to_vec().into()]).boxed());
    let (mut stop_signal, mut is_whole) = (std::pin::pin!(process::stop_signal()?), true);
    while let Some(Some(piece)) = unless(&mut stop_signal, pieces.try_next())
        .await
        .transpose()
        .map_err(|failure| format!("the logs have broken off: {failure}"))?
    {
        let piece = LogsResponse::decode(piece)?;
        let source = format!("{}@{}", piece.instance, piece.host.escape_debug());
        if !piece.problem.is_empty() {
            is_whole = request.follow;
            eprintln!("no log from {source}: {}", piece.problem.escape_debug());
            continue;
        }
        let prefix = if request.instance.is_some() { String::new() } else { format!("{source} | ") };
        output.print(|| to_json(&piece), piece.text.split_terminator('\n').map(|line| format!("{prefix}{line}")))?;
    }
    if is_whole { Ok(()) } else { Err("some logs could not be read".into()) }
}
