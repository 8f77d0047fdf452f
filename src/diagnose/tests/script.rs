//! Writes an exchange between two hosts, packet by packet.

use fastrand::Rng;

use super::scene::{ACK, Host, Request, Scene};
use super::{check, named};
use crate::diagnose::{Connection, End, Options, Origin, Region, Report};
use crate::rules::Severity;
use crate::testing::seeded;
use crate::wire::{Mtu, Nak, Operation, Psn, Syndrome};

pub struct Script {
    pub scene: Scene,
    pub rng: Rng,
    pub frames: Vec<Vec<u8>>,
}

impl Script {
    pub fn new() -> Script {
        let mut rng = seeded();
        let mut scene = Scene::random(&mut rng);
        (scene.client.address, scene.server.address) =
            ([198, 18, 0, 2].into(), [198, 18, 0, 1].into());
        (scene.client.psn, scene.mtu, scene.counts_ip_id) =
            (Psn::new(0x10_0000), Mtu::Mtu1024, true);
        Script {
            scene,
            rng,
            frames: Vec::new(),
        }
    }

    pub fn after_handshake() -> Script {
        let mut script = Script::new();
        script.frames = script.scene.handshake();
        script
    }

    /// From the handshake to the hang-up.
    pub fn whole_connection(scene: &Scene) -> Vec<Vec<u8>> {
        let mut script = Script::new();
        (script.scene, script.frames) = (scene.clone(), scene.handshake());
        script.writes(0..2).answer(ACK, 1);
        script.frames.push(scene.hang_up());
        script.frames
    }

    /// Hangs up, and shakes hands again with new numbers. Returns the old ones.
    pub fn reconnect(&mut self) -> Scene {
        let (old, new) = (self.scene.clone(), Scene::random(&mut self.rng));
        self.scene.client = Host {
            address: old.client.address,
            ..new.client
        };
        self.scene.server = Host {
            address: old.server.address,
            ..new.server
        };
        self.scene.client_port = new.client_port;
        self.frames.push(old.hang_up());
        self.frames.extend(self.scene.handshake());
        old
    }

    pub fn push(&mut self, packet: &Request) -> &mut Script {
        self.frames.push(self.scene.frame(packet));
        self
    }

    /// One packet, `index` PSNs after the first. Its address depends on nothing else.
    pub fn send(
        &mut self,
        operation: Operation,
        len: u32,
        index: u32,
        change: impl FnOnce(&mut Request),
    ) -> &mut Script {
        let psn = self.scene.client.psn + index;
        let mut request = self
            .scene
            .message(operation, 0, len, psn, &mut Rng::with_seed(index.into()))
            .remove(0);
        change(&mut request);
        self.push(&request)
    }

    pub fn writes(&mut self, indexes: impl IntoIterator<Item = u32>) -> &mut Script {
        indexes.into_iter().fold(self, |script, index| {
            script.send(Operation::Write, 64, index, |_| ())
        })
    }

    pub fn answer(&mut self, syndrome: Syndrome, index: u32) -> &mut Script {
        self.push(
            &self
                .scene
                .answer(syndrome, self.scene.client.psn + index, index + 1),
        )
    }

    pub fn nak(&mut self, nak: Nak, index: u32) -> &mut Script {
        self.answer(Syndrome::Nak(nak), index)
    }

    pub fn respond(&mut self, len: u32, index: u32, mtu: Mtu) -> &mut Script {
        let mut responder = self.scene.clone();
        responder.mtu = mtu;
        let responses = responder.read_responses(len, self.scene.client.psn + index, &mut self.rng);
        responses.iter().fold(self, Script::push)
    }

    pub fn report(&self) -> Report {
        check(Options::default(), &self.frames)
    }

    #[track_caller]
    pub fn gives(&self, expected: &[&str]) -> Report {
        let report = self.report();
        let named = Vec::from_iter(named(&report, Severity::Warning));
        assert_eq!(
            named,
            expected,
            "{:#?}",
            report
                .findings
                .iter()
                .map(|f| f.message())
                .collect::<Vec<_>>()
        );
        report
    }

    pub fn told(&self) -> Connection {
        let end = |host: Host| End {
            address: Some(host.address),
            qpn: Some(host.qpn),
            first_psn: Some(host.psn),
            regions: vec![Region::at(host.rkey, host.va)],
            ..End::default()
        };
        Connection {
            ends: [end(self.scene.client), end(self.scene.server)],
            origin: Origin::Cm,
            ..Connection::default()
        }
    }
}
