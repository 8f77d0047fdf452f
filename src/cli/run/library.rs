//! Makes a program load our library, whichever libibverbs it was linked with.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{borrow::Cow, env};

use rustix::fs::{MemfdFlags, StatVfsMountFlags, memfd_create, statvfs};

use crate::cli::exit::Failure;
use crate::launch::job::Job;

const LIBRARY: &str = "libsoftroce_verbs.so";
/// Empty in a developer's build: see `build.rs`.
static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libsoftroce_verbs.so"));
const HELPERS: [(&str, &[u8]); 3] = [
    (
        "cm-name.so",
        include_bytes!(concat!(env!("OUT_DIR"), "/cm-name.so")),
    ),
    ("valgrind.supp", include_bytes!("valgrind.supp")),
    ("tsan.supp", include_bytes!("tsan.supp")),
];
/// Links to the one library: a copy would be initialised twice.
const NAMES: [&str; 2] = ["libibverbs.so.1", "librdmacm.so.1"];
/// Our part of `LD_PRELOAD`, which a `softroce run` within the job replaces.
const PRELOADED: &str = "SOFTROCE_PRELOADED";

/// Where the library is.
#[derive(Debug)]
pub enum Library {
    Carried,
    At(PathBuf),
}

impl Library {
    pub fn find() -> Result<Library, Failure> {
        if !CARRIED.is_empty() {
            return Ok(Library::Carried);
        }
        let program = env::current_exe()?;
        let beside = program.parent().unwrap_or(Path::new("/"));
        let places = [beside.to_owned(), beside.join("../lib/softroce")];
        let library = (places.iter()).find_map(|place| place.join(LIBRARY).canonicalize().ok());
        Ok(Library::At(library.ok_or_else(|| {
            format!(
                "{LIBRARY} is neither in {} nor in {}; build it in the source tree with \
                 'cargo build --package softroce-verbs', and copy it there from target/debug",
                places[0].display(),
                places[1].display()
            )
        })?))
    }

    /// The file that has it.
    pub fn path(&self) -> &Path {
        match self {
            Library::Carried => Path::new("/proc/self/exe"),
            Library::At(path) => path,
        }
    }

    /// Sets the command's variables. They are good while the files that it returns stay open.
    pub fn preload(&self, command: &mut Command, job: &Job) -> io::Result<Vec<File>> {
        // A folder also serves children that change their user, or set `LD_PRELOAD` themselves.
        let folder = self.unpack().ok();
        let (paths, files) = match &folder {
            Some(folder) => {
                let names = [LIBRARY, HELPERS[0].0, HELPERS[1].0, HELPERS[2].0];
                (names.map(|name| folder.join(name)), Vec::new())
            }
            None => {
                let [first, second, third] = HELPERS.map(|(name, bytes)| in_memory(name, bytes));
                let files = [self.open()?, first?, second?, third?];
                let paths = files.each_ref().map(|file| job.path_of(file.as_raw_fd()));
                (paths, files.into())
            }
        };
        let [library, cm_name, valgrind, tsan] = paths.each_ref().map(|path| path.display());
        let ours = format!("{library}:{cm_name}");
        let others = env::var("LD_PRELOAD").unwrap_or_default();
        let others = env::var(PRELOADED).map_or(Cow::from(&others), |outer| {
            others.replace(&outer, "").into()
        });
        let preload = format!("{ours}:{others}");
        command.env("LD_PRELOAD", preload.trim_end_matches(':'));
        command.env(PRELOADED, ours);
        let mut prepend = |name, mut value: OsString, separator: &str| {
            if let Some(others) = env::var_os(name).filter(|others| !others.is_empty()) {
                value.extend([separator.into(), others]);
            }
            command.env(name, value);
        };
        if let Some(folder) = folder {
            prepend("LD_LIBRARY_PATH", folder.into(), ":");
        }
        // AddressSanitizer otherwise refuses to start behind a preloaded library.
        prepend("ASAN_OPTIONS", "verify_asan_link_order=0".into(), ":");
        prepend("TSAN_OPTIONS", format!("suppressions={tsan}").into(), ":");
        let suppressions = format!("--memcheck:suppressions={valgrind}");
        prepend("VALGRIND_OPTS", suppressions.into(), " ");
        Ok(files)
    }

    fn open(&self) -> io::Result<File> {
        match self {
            Library::Carried => in_memory(LIBRARY, CARRIED),
            Library::At(path) => File::open(path),
        }
    }

    /// Fills a temporary folder, which later runs use again.
    fn unpack(&self) -> io::Result<PathBuf> {
        let mut hash = crc32fast::Hasher::new();
        hash.update(self.path().as_os_str().as_encoded_bytes());
        hash.update(CARRIED);
        HELPERS.iter().for_each(|(_, bytes)| hash.update(bytes));
        let folder = private_folder(hash.finalize())?;
        match self {
            Library::Carried => store(&folder, LIBRARY, CARRIED)?,
            Library::At(path) => unless_there(symlink(path, folder.join(LIBRARY)))?,
        }
        for (name, bytes) in HELPERS {
            store(&folder, name, bytes)?;
        }
        (NAMES.iter()).try_for_each(|name| unless_there(symlink(LIBRARY, folder.join(name))))?;
        Ok(folder)
    }
}

fn in_memory(name: &str, bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).map(|()| file)
}

fn unless_there(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

/// A file appears whole, since another run may be about to load it.
fn store(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    if folder.join(name).exists() {
        return Ok(());
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    (file.as_file()).set_permissions(fs::Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    let outcome = file.persist_noclobber(folder.join(name));
    unless_there(outcome.map(drop).map_err(|refusal| refusal.error))
}

/// Whoever can write to the folder can run code in the program, so it must be the user's alone.
fn private_folder(hash: u32) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = std::path::absolute(env::temp_dir().join(format!("softroce-{user}-{hash:08x}")))?;
    unless_there(fs::DirBuilder::new().mode(0o755).create(&folder))?;
    let about = fs::symlink_metadata(&folder)?;
    let is_private = about.is_dir() && about.uid() == user && about.mode() & 0o022 == 0;
    // The loader and the sanitizers split their variables at these, or expand them.
    let is_plain = (folder.to_str()).is_some_and(|name| !name.contains([' ', ':', ';', ',', '$']));
    let can_load = !statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    match is_private && is_plain && can_load {
        true => Ok(folder),
        false => Err(io::ErrorKind::Unsupported.into()),
    }
}
