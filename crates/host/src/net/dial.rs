//! Opens connections and gRPC channels to URLs of every scheme.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use quorate_log::url::{Location, Url};
pub use quorate_rt::Socket;
use quorate_rt::{Dial, Io};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, UnixStream};
use tonic::transport::{Channel, Endpoint, Error};

use crate::tls::Connector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const KEEPALIVE: Duration = Duration::from_secs(15);
/// The connect timeout for a URL with TLS, which covers the handshake too.
const TLS_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Opens a gRPC channel. `tls` is used only if the URL asks for it. After a failure, the next call connects again.
pub async fn channel(
    url: &Url,
    tls: &Arc<Connector>,
    tune: impl FnOnce(Endpoint) -> Endpoint,
) -> Result<Channel, Error> {
    let authority = authority(url);
    let timeout = if url.tls { TLS_CONNECT_TIMEOUT } else { CONNECT_TIMEOUT };
    let endpoint = tune(Endpoint::from_shared(format!("http://{authority}"))?.connect_timeout(timeout));
    let (url, tls) = (url.clone(), tls.clone());
    endpoint.connect_with_connector(tower::service_fn(move |_: http::Uri| connect(url.clone(), tls.clone()))).await
}

pub fn authority(url: &Url) -> String {
    match url.location {
        Location::Tcp { .. } => url.location.to_string(),
        Location::Unix(_) => "localhost".to_owned(),
    }
}

/// Connects to the URL's address without TLS, even if the URL has it.
pub async fn plain(url: &Url) -> io::Result<Socket> {
    Ok(match &url.location {
        Location::Tcp { port, .. } => {
            let socket = TcpStream::connect((url.host_name(), *port)).await?;
            socket.set_nodelay(true)?;
            SockRef::from(&socket)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 3))?;
            Box::new(socket)
        }
        Location::Unix(path) => Box::new(UnixStream::connect(path).await?),
    })
}

pub async fn connect(url: Url, tls: Arc<Connector>) -> io::Result<TokioIo<Socket>> {
    let socket = plain(&url).await?;
    Ok(TokioIo::new(if url.tls { tls.connect(url.host_name(), socket).await? } else { socket }))
}

impl Dial for Connector {
    fn dial(self: Arc<Self>, url: Url) -> Io<'static, Socket> {
        Box::pin(async move {
            let socket = plain(&url).await?;
            if url.tls { self.connect_for(&[], url.host_name(), socket).await } else { Ok(socket) }
        })
    }
}
