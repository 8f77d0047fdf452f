//! The process's one device, and the way from its events to the program's objects.

use std::net::IpAddr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::*};
use std::time::Duration;
use std::{fmt, ptr};

use rustc_hash::FxHashMap;
use softroce::launch::{Launch, Launched};
use softroce::verbs::raw::{Driver, Notice, Watcher};
use softroce_proto::sync::{Mutex, MutexGuard};
use softroce_proto::transport::{CqId, SrqId};
use softroce_proto::wire::Qpn;

use crate::failure::{Result, call, refuse};
use crate::interposed::with_real_files;
use crate::job::{self, Publisher, Sign};
use crate::object::{Ref, SpinLock};
use crate::signals::without_signals;
use crate::verbs::{Context, Cq, Gids, Qp, Srq};
use crate::{cm, verbs};

static CURRENT: AtomicPtr<Adapter> = AtomicPtr::new(ptr::null_mut());
/// Not a mutex, so that a forked child can clear it.
static OPENING: SpinLock = SpinLock::new();

#[derive(Default)]
pub struct Registry {
    pub contexts: Vec<Ref<Context>>,
    pub cqs: FxHashMap<CqId, Ref<Cq>>,
    pub srqs: FxHashMap<SrqId, Ref<Srq>>,
    pub qps: FxHashMap<Qpn, Ref<Qp>>,
    pub regions: FxHashMap<u32, Ref<verbs::Mr>>,
    /// The keys of windows, each with its context.
    pub windows: FxHashMap<u32, Ref<Context>>,
    pub xrc: verbs::xrc::Registry,
    pub cm: cm::Registry,
}

pub struct Adapter {
    pub launch: Launch,
    pub launched: Launched,
    registry: Mutex<Registry>,
    gids: Mutex<Gids>,
    handles: AtomicU32,
    pub publisher: Publisher,
}

impl Adapter {
    /// Opens the device, if this process has not yet.
    pub fn get() -> Result<&'static Adapter> {
        if let Some(adapter) = Adapter::current() {
            return Ok(adapter);
        }
        OPENING.lock();
        let outcome =
            std::panic::catch_unwind(|| Adapter::current().map_or_else(Adapter::open, Ok));
        OPENING.unlock();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn current() -> Option<&'static Adapter> {
        // SAFETY: an adapter is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    fn open() -> Result<&'static Adapter> {
        static HOOKS: Once = Once::new();
        // SAFETY: the library is never unloaded.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(reset_after_fork));
            libc::atexit(close_at_exit);
        });
        let launch = launch()?;
        job::note(Sign::Listed);
        let launched = without_signals(|| with_real_files(|| launch.open()));
        let launched = launched.or_else(|why| refuse(libc::ENODEV, why))?;
        job::note(Sign::Opened);
        let adapter: &'static Adapter = Box::leak(Box::new(Adapter {
            launch,
            gids: Mutex::new(Gids::of(&launched.device.device().addresses())),
            launched,
            registry: Mutex::default(),
            handles: AtomicU32::new(0),
            publisher: Publisher::new(),
        }));
        adapter.launched.device.with(|driver| {
            driver.endpoint.engine.settings_mut().polling_frees_slots = true;
            driver.watch(adapter);
        });
        CURRENT.store(ptr::from_ref(adapter).cast_mut(), Release);
        Ok(adapter)
    }

    /// Its locks may have been held at the fork, so a child must not touch it.
    pub fn is_inherited(&self) -> bool {
        !ptr::eq(self, CURRENT.load(Relaxed))
    }

    pub fn check_own(&'static self) -> Result<&'static Adapter> {
        match self.is_inherited() {
            true => refuse(
                libc::EACCES,
                "the device was opened before a fork; the child must open it again",
            ),
            false => Ok(self),
        }
    }

    pub fn with<T>(&self, body: impl FnOnce(&mut Driver) -> T) -> T {
        self.launched.device.with(body)
    }

    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    pub fn next_handle(&self) -> u32 {
        self.handles.fetch_add(1, Relaxed)
    }

    /// As last read.
    pub fn gids(&self) -> Gids {
        *self.gids.lock()
    }

    pub fn read_gids(&self) -> Gids {
        self.note_addresses(&self.launched.device.device().addresses())
    }

    pub fn note_addresses(&self, addresses: &[IpAddr]) -> Gids {
        let gids = Gids::of(addresses);
        *self.gids.lock() = gids;
        gids
    }
}

pub fn launch() -> Result<Launch> {
    Launch::from_environment().or_else(|why| refuse(libc::EINVAL, why))
}

extern "C" fn reset_after_fork() {
    CURRENT.store(ptr::null_mut(), Release);
    OPENING.unlock();
}

/// Does what the kernel does for a process that ends.
extern "C" fn close_at_exit() {
    const LINGER: Duration = Duration::from_secs(1);
    // A signal handler may have called exit in the middle of one of our calls.
    let Some(adapter) =
        Adapter::current().filter(|adapter| adapter.launched.device.is_free(LINGER))
    else {
        return;
    };
    // `call` prints the reason for a failure.
    let _ = call("at exit", || {
        adapter.with(|driver| cm::close_all(adapter, driver));
        let outcome = adapter.launched.device.device().flush(LINGER);
        adapter.launched.finish();
        Ok(outcome?)
    });
}

impl Watcher for Adapter {
    fn count(&self, driver: &Driver) {
        self.publisher.publish(driver);
    }

    fn notice(&self, driver: &mut Driver, notice: Notice) {
        match notice {
            Notice::Engine(event) => verbs::raise(&self.registry(), event),
            Notice::Link { is_up } => verbs::raise_for_port(&self.registry(), is_up),
            Notice::Relay(slot, relay) => self.registry().xrc.relay(slot, relay),
            Notice::Cm(event) => cm::hear(self, driver, event),
            Notice::Sought(peer, outcome) => {
                cm::end_resolving(self, peer, outcome.map_err(Into::into))
            }
        }
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Adapter")
    }
}
