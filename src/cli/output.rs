//! Files that a command writes beside what it prints.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::exit::Failure;
use super::input::is_standard_input;
use crate::connect::spec::Declared;

/// A file that is known to be writable, and is left as it was until it is written.
#[derive(Debug)]
pub struct Output {
    path: PathBuf,
    file: File,
    /// It was made here, and is removed again unless it is written.
    is_unused: bool,
}

/// A device and an inode, which all names of a file share.
type Identity = (u64, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Input,
    Output,
    /// Standard output or standard error is redirected to it.
    Stream,
}

#[derive(Debug)]
struct Claim {
    file: Identity,
    role: Role,
    /// As a message names it.
    name: String,
    /// The key of the region whose `load=` or `dump=` it is.
    region: Option<u32>,
}

/// Opens a command's outputs before the work begins, so that none overwrites an input or another.
/// The calls may come in any order.
#[derive(Debug)]
pub struct Outputs {
    claims: Vec<Claim>,
    dump_directories: Vec<PathBuf>,
}

impl Default for Outputs {
    fn default() -> Outputs {
        let streams = [
            (metadata_of(io::stdout()), "standard output"),
            (metadata_of(io::stderr()), "standard error"),
        ];
        // A pipe or a terminal may be named as /dev/stdout, and loses nothing by it.
        let claims = streams.into_iter().filter_map(|(metadata, name)| {
            let metadata = metadata.ok().filter(Metadata::is_file)?;
            Claim::new(&metadata, Role::Stream, name.to_owned())
        });
        Outputs {
            claims: claims.collect(),
            dump_directories: Vec::new(),
        }
    }
}

impl Outputs {
    /// Names a file that the command reads, or `-`.
    pub fn spare(&mut self, input: &Path) -> Result<(), Failure> {
        self.claim(Claim::of_input(input))
    }

    /// Names a file, or `-`, that another program uses as it likes, and that our outputs avoid.
    pub fn avoid(&mut self, path: &Path, what: &str) -> Result<(), Failure> {
        let theirs = Claim::of_input(path).map(|claim| Claim {
            name: what.to_owned(),
            ..claim
        });
        let mut ours = self.claims.iter().filter(|it| it.role == Role::Output);
        ours.try_for_each(|ours| theirs.iter().try_for_each(|it| it.check_against(ours)))
    }

    /// Opens the file that `option` names, if it was given.
    pub fn open(&mut self, option: &str, path: Option<&Path>) -> Result<Option<Output>, Failure> {
        let Some(path) = path else { return Ok(None) };
        let name = format!("{option} {}", path.display());
        if is_standard_input(path) {
            return Err(format!("{name}: standard output is in use; name a file").into());
        }
        self.open_as(name, path, None).map(Some)
    }

    /// Spares each `load=`, and opens each `dump=`, which may be its own region's `load=`.
    pub fn regions(&mut self, declared: &Declared) -> Result<Vec<Output>, Failure> {
        for region in &declared.regions {
            let claim = region.load.as_deref().and_then(|path| {
                let name = format!("--mr load={}", path.display());
                Claim::new(&fs::metadata(path).ok()?, Role::Input, name)
            });
            let region = Some(region.rkey);
            self.claim(claim.map(|claim| Claim { region, ..claim }))?;
        }
        let dumps = declared.regions.iter().filter_map(|region| {
            let path = region.dump.as_deref()?;
            let name = format!("--mr dump={}", path.display());
            Some(self.open_as(name, path, Some(region.rkey)))
        });
        dumps.collect()
    }

    /// Makes the directory of `--dump`, in which any file with a dump's name may be overwritten.
    pub fn dump_directory(&mut self, directory: &Path) -> Result<(), Failure> {
        fs::create_dir_all(directory)
            .map_err(|error| format!("--dump {}: {error}", directory.display()))?;
        self.dump_directories.push(directory.to_owned());
        self.check_dump_directories()
    }

    fn open_as(
        &mut self,
        name: String,
        path: &Path,
        region: Option<u32>,
    ) -> Result<Output, Failure> {
        let claim = |metadata: &Metadata| {
            Claim::new(metadata, Role::Output, name.clone()).map(|it| Claim { region, ..it })
        };
        let existing = fs::metadata(path).ok();
        // Before it is opened, since a running program cannot be, and a FIFO would make us wait.
        self.claim(existing.as_ref().and_then(claim))?;
        let is_fifo = existing.as_ref().is_some_and(|it| it.file_type().is_fifo());
        // This stays open until the FIFO is opened again, or its reader would see an end.
        let trial = is_fifo.then(|| {
            rustix::fs::open(
                path,
                OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
                Mode::empty(),
            )
        });
        if matches!(trial, Some(Err(Errno::NXIO))) {
            writeln!(
                io::stderr(),
                "{name}: waiting for a reader of this named pipe"
            )
            .ok();
        }
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path);
        let output = Output {
            file: file.map_err(|error| format!("{name}: cannot write: {error}"))?,
            path: path.to_owned(),
            is_unused: existing.is_none(),
        };
        if output.is_unused {
            self.claim(claim(&output.file.metadata()?))?;
        }
        Ok(output)
    }

    fn claim(&mut self, claim: Option<Claim>) -> Result<(), Failure> {
        let Some(claim) = claim else { return Ok(()) };
        (self.claims.iter()).try_for_each(|other| claim.check_against(other))?;
        self.claims.push(claim);
        self.check_dump_directories()
    }

    /// Our own outputs exist by now, so they are among the files that are listed.
    fn check_dump_directories(&self) -> Result<(), Failure> {
        for directory in &self.dump_directories {
            // `replay` has a directory in it for each host.
            let paths = entries(directory).flat_map(|path| entries(&path).chain([path]));
            let dumps = paths.filter(|path| crate::region_files::is_part_name(path));
            for dump in dumps.filter_map(|path| {
                let name = format!("--dump's {}", path.display());
                Claim::new(&fs::metadata(path).ok()?, Role::Output, name)
            }) {
                (self.claims.iter()).try_for_each(|other| dump.check_against(other))?;
            }
        }
        Ok(())
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn metadata_of(stream: impl AsFd) -> io::Result<Metadata> {
    duplicate(stream)?.metadata()
}

/// A standard stream as a file, with no lock and no buffer.
pub fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

impl Claim {
    /// `None` for a device such as /dev/null, which has nothing to overwrite.
    fn new(metadata: &Metadata, role: Role, name: String) -> Option<Claim> {
        let kind = metadata.file_type();
        (kind.is_file() || kind.is_fifo() || kind.is_block_device()).then(|| Claim {
            file: (metadata.dev(), metadata.ino()),
            role,
            name,
            region: None,
        })
    }

    fn of_input(path: &Path) -> Option<Claim> {
        let (metadata, name) = match is_standard_input(path) {
            true => (metadata_of(io::stdin()), "standard input".to_owned()),
            false => (fs::metadata(path), format!("the input {}", path.display())),
        };
        Claim::new(&metadata.ok()?, Role::Input, name)
    }

    fn check_against(&self, other: &Claim) -> Result<(), Failure> {
        let may_share = (self.role == other.role && self.role != Role::Output)
            || (self.region.is_some() && self.region == other.region);
        if self.file != other.file || may_share {
            return Ok(());
        }
        let (writer, victim) = match (self.role, other.role) {
            (Role::Output, _) | (_, Role::Input) => (&self.name, &other.name),
            _ => (&other.name, &self.name),
        };
        Err(
            format!("{writer}: this file is also {victim}, and would be overwritten; name another")
                .into(),
        )
    }
}

impl Output {
    /// Replaces what the file holds.
    pub fn write<T>(
        self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> Result<T, Failure> {
        let replace = || {
            self.empty()?;
            let mut out = BufWriter::with_capacity(1 << 16, &self.file);
            let value = write(&mut out)?;
            out.flush().map(|()| value)
        };
        let value = replace().map_err(|error| self.failure(&error))?;
        self.keep();
        Ok(value)
    }

    /// Empties the file, for a command that writes it as it runs.
    pub fn begin(self) -> Result<File, Failure> {
        let file = self.empty().and_then(|()| self.file.try_clone());
        let file = file.map_err(|error| self.failure(&error))?;
        self.keep();
        Ok(file)
    }

    /// Leaves the file in place, for whoever writes it by its name.
    pub fn keep(mut self) {
        self.is_unused = false;
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn empty(&self) -> io::Result<()> {
        match self.file.metadata()?.is_file() {
            true => self.file.set_len(0),
            false => Ok(()),
        }
    }

    fn failure(&self, error: &io::Error) -> Failure {
        format!("{}: cannot write: {error}", self.path.display()).into()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_unused {
            // The path may be a link that was there before.
            _ = fs::canonicalize(&self.path).and_then(fs::remove_file);
        }
    }
}
