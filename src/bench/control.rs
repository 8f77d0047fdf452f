//! The connection over which a perftest handshake goes.

use std::io::{ErrorKind as IoError, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::{PEER_TIMEOUT, peer_timeout};
use crate::connect::handshake::{Abilities, Carrier, Client, ClientStep, MAX_SEND_LEN, Test};
use crate::verbs::{
    Access, CmOptions, CompletionQueue, Device, ErrorKind, QpOptions, QueuePair, ReceiveRequest,
    Region, SendRequest, Status, Transport, WorkKind,
};

/// A stock server listens for each connection only just before it is due.
const LISTEN_DELAY: Duration = Duration::from_secs(2);

/// What carries perftest's handshake.
#[derive(Debug)]
pub enum Control {
    Tcp(TcpStream),
    Sends {
        qp: QueuePair,
        cq: CompletionQueue,
        inbox: Region,
        timeout: Duration,
    },
}

impl Control {
    pub fn tcp(server: SocketAddr) -> Result<Control> {
        let stream = TcpStream::connect_timeout(&server, PEER_TIMEOUT).map_err(|error| {
            let hint = match error.kind() {
                IoError::ConnectionRefused => "; start the server first, without -R",
                IoError::NetworkUnreachable => {
                    "; this handshake goes by the kernel's routes, also with --ip: \
                    add one, or connect with -R or --qp"
                }
                _ => "",
            };
            anyhow!("cannot connect to TCP {server}: {error}{hint}")
        })?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PEER_TIMEOUT))?;
        Ok(Control::Tcp(stream))
    }

    pub fn over_cm(device: &Device, server: SocketAddr, options: &CmOptions) -> Result<Control> {
        let (domain, cq) = (device.create_domain(), device.create_cq(64)?);
        let qp = domain.create_qp(&QpOptions::new(Transport::Rc, &cq))?;
        let inbox = domain.register(MAX_SEND_LEN, Access::LOCAL_WRITE)?;
        qp.post_receive(&[ReceiveRequest::new(&inbox)])?;
        qp.connect(
            server,
            &options.clone().initiator_depth(0).responder_depth(0),
        )?;
        let timeout = peer_timeout(device);
        Ok(Control::Sends {
            qp,
            cq,
            inbox,
            timeout,
        })
    }

    fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            // A server that has gone shows at the next read, which says what it owed.
            Control::Tcp(stream) => drop(stream.write_all(message)),
            Control::Sends { qp, .. } => qp.post_send(&[SendRequest::send_inline(message)])?,
        }
        Ok(())
    }

    /// `None` once the server has closed it.
    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        match self {
            Control::Tcp(stream) => {
                let mut bytes = [0; 4096];
                match stream.read(&mut bytes) {
                    Err(error) if error.kind() == IoError::WouldBlock => {
                        bail!("nothing came in {PEER_TIMEOUT:?}")
                    }
                    Ok(0) | Err(_) => Ok(None),
                    Ok(count) => Ok(Some(bytes[..count].to_vec())),
                }
            }
            Control::Sends {
                qp,
                cq,
                inbox,
                timeout,
            } => loop {
                let done = cq.wait(*timeout)?;
                if done.status() == Status::Flushed {
                    return Ok(None);
                } else if done.clone().into_result()?.kind() == WorkKind::Receive {
                    let message = inbox.to_vec(0, done.byte_len())?;
                    qp.post_receive(&[ReceiveRequest::new(&*inbox)])?;
                    return Ok(Some(message));
                }
            },
        }
    }
}

/// Connects by CM, also to a server that is only about to listen.
pub fn connect_soon(
    device: &Device,
    qp: &QueuePair,
    server: SocketAddr,
    options: &CmOptions,
) -> Result<()> {
    let runtime = device.runtime();
    let end = runtime.now() + runtime.scaled(LISTEN_DELAY);
    loop {
        match qp.connect(server, options) {
            Err(error) if error.kind() == ErrorKind::Rejected && runtime.now() < end => {
                runtime.sleep(runtime.scaled(Duration::from_millis(20)));
            }
            result => return Ok(result.map(drop)?),
        }
    }
}

/// A handshake that does its own talking.
#[derive(Debug)]
pub struct Talk {
    pub client: Client,
    control: Control,
}

impl Talk {
    pub fn new(control: Control, abilities: Abilities, test: Test) -> Talk {
        let carrier = match control {
            Control::Tcp(_) => Carrier::Tcp,
            Control::Sends { .. } => Carrier::Sends,
        };
        Talk {
            client: Client::perftest(carrier, abilities, test),
            control,
        }
    }

    /// The next step that is not a message. The one before must have been answered.
    pub fn next_step(&mut self) -> Result<ClientStep> {
        loop {
            match self.client.poll()? {
                Some(ClientStep::Send(message)) => self.control.send(&message)?,
                Some(step) => return Ok(step),
                None => {
                    let owed = || format!("the server owes {}", self.client.awaited());
                    match self.control.receive().with_context(owed)? {
                        Some(bytes) => self.client.receive(&bytes),
                        None => self.client.close(),
                    }
                }
            }
        }
    }
}
