//! The safe verbs API, used as a program uses it.

mod connections;
mod datagrams;
mod operations;
mod queues;
mod reasons;
mod recordings;
mod windows;
mod xrc;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use softroce::verbs::*;

/// Only a failure takes this long.
const TIMEOUT: Duration = Duration::from_secs(60);
const REGION_LEN: usize = 1 << 16;

/// A queue pair with a region, and queues of its own for sends and receives.
struct End {
    device: Device,
    domain: Domain,
    sends: CompletionQueue,
    receives: CompletionQueue,
    qp: QueuePair,
    region: Region,
}

impl End {
    fn new(device: &Device, transport: Transport) -> End {
        End::with(device, transport, |options| options)
    }

    fn with(device: &Device, transport: Transport, edit: impl Fn(QpOptions) -> QpOptions) -> End {
        let domain = device.create_domain();
        let [sends, receives] = [(); 2].map(|()| device.create_cq(256).unwrap());
        let options = edit(QpOptions::new(transport, &sends).receive_cq(&receives));
        End {
            qp: domain.create_qp(&options).unwrap(),
            region: domain.register(REGION_LEN, Access::all()).unwrap(),
            device: device.clone(),
            domain,
            sends,
            receives,
        }
    }

    /// Two ends in INIT, on devices joined in memory.
    fn pair(transport: Transport) -> (End, End) {
        let (near, far) = Device::pair().unwrap();
        (End::new(&near, transport), End::new(&far, transport))
    }

    fn connected(transport: Transport) -> (End, End) {
        let (near, far) = End::pair(transport);
        join(&near, &far);
        (near, far)
    }

    /// What a peer sets to reach this end. A busy machine does not use up its retries.
    fn path(&self) -> Attributes {
        Attributes::new()
            .address(self.device.addresses()[0])
            .peer_qpn(self.qp.qpn())
            .access(Access::all())
            .mtu(Mtu::Mtu1024)
            .ack_timeout(19)
    }

    fn finish(&self, request: SendRequest<'_>) -> Completion {
        self.qp.post_send(&[request]).unwrap();
        self.sends.wait(TIMEOUT).unwrap()
    }

    #[track_caller]
    fn run(&self, request: SendRequest<'_>) -> Completion {
        self.finish(request).into_result().unwrap()
    }

    fn expect_message(&self) {
        let receive = ReceiveRequest::new(&self.region);
        self.qp.post_receive(&[receive]).unwrap();
    }

    #[track_caller]
    fn arrival(&self) -> Completion {
        self.receives.wait(TIMEOUT).unwrap().into_result().unwrap()
    }

    fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        self.region.to_vec(offset, len).unwrap()
    }

    /// Puts noise at the start of the region.
    fn fill(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
        self.region.write(0, &bytes).unwrap();
        bytes
    }
}

fn join(near: &End, far: &End) {
    near.qp.activate(&far.path()).unwrap();
    far.qp.activate(&near.path()).unwrap();
}

/// The first event that `pick` takes.
#[track_caller]
fn event<T>(device: &Device, pick: impl FnMut(Event) -> Option<T>) -> T {
    let mut events = std::iter::from_fn(|| device.next_event(TIMEOUT));
    events.find_map(pick).expect("the event never came")
}

/// Waits until the device has dropped a packet by this rule.
#[track_caller]
fn dropped(device: &Device, rule: &str) -> Error {
    let start = Instant::now();
    loop {
        let mut drops = device.drops().into_iter().map(|(error, _)| error);
        if let Some(error) = drops.find(|error| error.rule() == Some(rule)) {
            return error;
        }
        assert!(start.elapsed() < TIMEOUT, "{:?}", device.drops());
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn says<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    let is_right = error.kind() == kind && error.to_string().contains(words);
    assert!(is_right, "expected {kind:?} with '{words}', got {error:?}");
    error
}

#[track_caller]
fn failed(completion: Completion, status: Status, rule: &str) -> Error {
    let found = (
        completion.status(),
        completion.error().and_then(Error::rule),
    );
    assert_eq!(found, (status, Some(rule)), "{completion:?}");
    completion.into_result().unwrap_err()
}
