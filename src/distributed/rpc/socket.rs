//! Sockets: where to listen, how to connect, and how to cut a connection that gRPC holds.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use parking_lot::Mutex;
use socket2::{Domain, SockRef, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_rustls::rustls;
use tonic::transport::server::Connected;

use super::tls::{self, Encrypted, Tls};
use super::{Network, Secret, names, unix};
use crate::cluster::split_address;

/// For each address of a name.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Frees idle links to machines that vanished. Heartbeats notice a death much sooner.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(30);
const ACCEPT_BACKLOG: i32 = 1024;

pub(super) async fn listen(address: &str, may_go_public: bool) -> Result<TcpListener> {
    let (host, port) = split_address(address)?;
    // With a secret a name is not looked up: many machines map their own name to loopback,
    // and a pod's name may not resolve yet.
    let known = match names::literal(host, port) {
        None if !may_go_public => names::lookup(host, port).await.ok(),
        literal => literal,
    };
    let loopback = known.filter(|all| all.iter().all(|one| one.ip().is_loopback()));
    let bound = match loopback.as_deref() {
        Some([first, ..]) => bind(*first),
        _ if may_go_public => bind_everywhere(port),
        _ => bail!(
            "listening at {address} is open to other machines, so it needs a secret that they \
             share: give every process the same {} or --token_file, or pass --insecure on a network you trust",
            Secret::VARIABLE
        ),
    };
    bound.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "cannot listen at {address}: port {port} is already in use, perhaps by another \
             process with this role and index; stop that one or choose another port"
        ),
        _ => anyhow!("cannot listen at {address}: {error}"),
    })
}

fn bind_everywhere(port: u16) -> io::Result<TcpListener> {
    match bind((Ipv6Addr::UNSPECIFIED, port).into()) {
        // A machine without IPv6.
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind((Ipv4Addr::UNSPECIFIED, port).into())
        }
        outcome => outcome,
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A restarted process need not wait for the old one's connections to time out.
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(ACCEPT_BACKLOG)?;
    TcpListener::from_std(socket.into())
}

pub(super) async fn connect(address: &str, network: &Network) -> Result<Socket> {
    let (host, port) = split_address(address)?;
    let mut first_error = None;
    for candidate in names::lookup(host, port).await? {
        if network.uses_unix_sockets()
            && let Some(stream) = unix::connect(candidate).await
        {
            return Ok(Socket::unix(stream)?);
        }
        let error = match timeout(CONNECT_TIMEOUT, TcpStream::connect(candidate)).await {
            // TCP can connect a socket to itself when nothing listens on a local port.
            Ok(Ok(stream)) if stream.local_addr()? == candidate => anyhow!("connection refused"),
            Ok(Ok(stream)) => return Ok(Socket::tcp(stream, network.tcp_only)?),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                anyhow!("connection refused")
            }
            Ok(Err(error)) => error.into(),
            Err(_) => anyhow!("no answer within {CONNECT_TIMEOUT:?}"),
        };
        first_error.get_or_insert(error);
    }
    Err(first_error.unwrap_or_else(|| anyhow!("the name {host} has no address")))
}

/// A connection that can be cut from outside. The gRPC stack alone would wait for ever to finish
/// writing to a frozen peer.
pub(super) struct Socket {
    stream: Stream,
    control: Arc<Control>,
    tls_error: Arc<OnceLock<rustls::Error>>,
}

enum Stream {
    Plain(TcpStream),
    Unix(UnixStream),
    Encrypted(Box<Encrypted>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    /// TCP in the clear.
    Plain,
    /// A Unix socket to a process of the same user.
    Unix,
    Encrypted,
}

trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

struct Control {
    duplicate: socket2::Socket,
    claimed: AtomicBool,
    transport: Mutex<Transport>,
    /// The peer is on this machine, and memory may be shared with it.
    is_same_host: bool,
}

#[derive(Clone)]
pub(super) struct SocketHandle(Weak<Control>);

/// Cuts the connection when dropped.
pub(super) struct SocketGuard(SocketHandle);

impl Socket {
    pub fn tcp(stream: TcpStream, tcp_only: bool) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let duplicate = SockRef::from(&stream).try_clone()?;
        duplicate.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER))?;
        let peer = stream.peer_addr()?.ip().to_canonical();
        let is_same_host = peer.is_loopback() || peer == stream.local_addr()?.ip().to_canonical();
        Ok(Self::new(
            Stream::Plain(stream),
            duplicate,
            is_same_host && !tcp_only,
        ))
    }

    pub fn unix(stream: UnixStream) -> io::Result<Self> {
        let duplicate = SockRef::from(&stream).try_clone()?;
        Ok(Self::new(Stream::Unix(stream), duplicate, true))
    }

    fn new(stream: Stream, duplicate: socket2::Socket, is_same_host: bool) -> Self {
        let transport = match stream {
            Stream::Plain(_) => Transport::Plain,
            Stream::Unix(_) => Transport::Unix,
            Stream::Encrypted(_) => Transport::Encrypted,
        };
        let control = Arc::new(Control {
            duplicate,
            is_same_host,
            claimed: AtomicBool::new(false),
            transport: Mutex::new(transport),
        });
        Self {
            stream,
            control,
            tls_error: Arc::default(),
        }
    }

    pub fn is_on_loopback(&self) -> bool {
        match &self.stream {
            Stream::Plain(stream) => stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()),
            stream => matches!(stream, Stream::Unix(_)),
        }
    }

    /// The caller's side of the handshake. A Unix socket needs none.
    pub async fn start_tls(mut self, tls: &Tls, address: &str) -> Result<Self> {
        if let Stream::Plain(stream) = self.stream {
            let opened = tls.connect(stream, address).await.inspect_err(|error| {
                if let Some(cause) = error.downcast_ref().and_then(tls::cause) {
                    let _ = self.tls_error.set(cause);
                }
            });
            self.stream = Stream::Encrypted(Box::new(opened?));
        }
        Ok(self)
    }

    /// A caller that begins no handshake stays plain, since health probes and outside programs
    /// know no TLS. `admit` decides what it may do.
    pub async fn answer_tls(mut self, tls: &Tls) -> Result<Self> {
        self.stream = match self.stream {
            Stream::Plain(stream) if tls::is_wanted_by_caller(&stream).await => {
                let stream = tls.accept(stream).await?;
                *self.control.transport.lock() = Transport::Encrypted;
                Stream::Encrypted(Box::new(stream))
            }
            stream => stream,
        };
        Ok(self)
    }

    /// Gets set if TLS fails. A refused certificate shows only at the first read, deep inside gRPC.
    pub fn tls_error(&self) -> Arc<OnceLock<rustls::Error>> {
        self.tls_error.clone()
    }

    fn duplex(&mut self) -> Pin<&mut dyn Duplex> {
        Pin::new(match &mut self.stream {
            Stream::Plain(stream) => stream,
            Stream::Unix(stream) => stream,
            Stream::Encrypted(stream) => stream,
        })
    }

    pub fn handle(&self) -> SocketHandle {
        SocketHandle(Arc::downgrade(&self.control))
    }
}

impl SocketHandle {
    /// Of an accepted connection.
    pub fn transport(&self) -> Transport {
        (self.0.upgrade()).map_or(Transport::Plain, |control| *control.transport.lock())
    }

    /// Open, and without a link.
    pub fn is_unclaimed(&self) -> bool {
        (self.0.upgrade()).is_some_and(|control| !control.claimed.load(Ordering::Relaxed))
    }

    /// Leaves it to the caller to close the connection.
    pub fn keep_open(&self) {
        if let Some(control) = self.0.upgrade() {
            control.claimed.store(true, Ordering::Relaxed);
        }
    }

    /// Ties the connection's life to a link. `None` if it is gone or already has one.
    pub fn claim(&self) -> Option<SocketGuard> {
        let taken = self.0.upgrade()?.claimed.swap(true, Ordering::Relaxed);
        (!taken).then(|| SocketGuard(self.clone()))
    }
}

impl SocketGuard {
    pub fn is_same_host(&self) -> bool {
        (self.0.0.upgrade()).is_some_and(|control| control.is_same_host)
    }
}

impl Drop for SocketGuard {
    fn drop(&mut self) {
        if let Some(control) = self.0.0.upgrade() {
            // Fails only if the connection has already ended.
            let _ = control.duplicate.shutdown(Shutdown::Both);
        }
    }
}

impl Connected for Socket {
    type ConnectInfo = SocketHandle;

    fn connect_info(&self) -> SocketHandle {
        self.handle()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = self.duplex().poll_read(context, buffer);
        if let Poll::Ready(Err(error)) = &polled
            && let Some(cause) = tls::cause(error)
        {
            let _ = self.tls_error.set(cause);
        }
        polled
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.duplex().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.duplex().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.duplex().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.duplex().poll_shutdown(context)
    }
}
