//! Set-ups over TCP, where the core's own host connects to us.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::{Cores, Host, Session, Streams, ipv4};
use crate::endpoint::stack::TcpServer;

impl Cores {
    /// Accepts, reads and answers TCP clients, as far as that is possible without waiting.
    pub(in crate::responder) fn serve_tcp(
        &mut self,
        now: Duration,
        (host, streams): (&mut Host, &mut Streams),
        tcp: &mut dyn TcpServer,
    ) -> io::Result<()> {
        while let Some(client) = tcp.accept()? {
            let peer = ipv4(client.peer).filter(|peer| host.admits((*peer.ip()).into()));
            if (peer.and_then(|peer| self.open_session(peer, Some(client.id), host))).is_none() {
                tcp.close(client.id);
            }
        }
        let mut buffer = [0; 1 << 12];
        for index in (0..self.sessions.len()).rev() {
            let Some(client) = self.sessions[index].client else {
                continue;
            };
            let is_open = match tcp.read(client, &mut buffer) {
                Err(error) => error.kind() == ErrorKind::WouldBlock,
                Ok(0) => false,
                Ok(len) => {
                    self.receive(index, &buffer[..len], now, host, streams);
                    true
                }
            };
            let Session {
                unsent, has_failed, ..
            } = &mut self.sessions[index];
            if !unsent.is_empty() {
                unsent.drain(..tcp.write(client, unsent).unwrap_or(0));
            }
            // Its queue pair stays, since packets may still be on their way.
            if !is_open || *has_failed || unsent.len() > buffer.len() {
                tcp.close(client);
                self.sessions.remove(index);
            }
        }
        Ok(())
    }
}
