//! Files that a command writes beside what it prints.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::exit::Failure;
use super::input::is_standard_input;

/// A file that is known to be writable, and is left as it was until it is written.
#[derive(Debug)]
pub struct Output {
    path: PathBuf,
    file: File,
    /// It was made here, and is removed again unless it is written.
    is_unused: bool,
}

/// Opens a command's outputs before the work begins, so that none overwrites an input or another.
#[derive(Debug, Default)]
pub struct Outputs {
    /// The device and inode of each file in use, and what it is.
    taken: Vec<((u64, u64), String)>,
}

impl Outputs {
    /// Names a file that the command reads, or `-`.
    pub fn sparing(mut self, input: &Path) -> Outputs {
        let metadata = match is_standard_input(input) {
            true => {
                (io::stdin().as_fd().try_clone_to_owned()).and_then(|fd| File::from(fd).metadata())
            }
            false => fs::metadata(input),
        };
        let identity = metadata.ok().as_ref().and_then(identity);
        self.taken
            .extend(identity.map(|id| (id, "an input".to_owned())));
        self
    }

    /// Opens the file that `option` names, if it was given.
    pub fn open(&mut self, option: &str, path: Option<&Path>) -> Result<Option<Output>, Failure> {
        let Some(path) = path else { return Ok(None) };
        let refusal = |why: String| Failure::from(format!("{option} {}: {why}", path.display()));
        if is_standard_input(path) {
            return Err(refusal(
                "standard output has the report; name a file".to_owned(),
            ));
        }
        let existing = fs::metadata(path).ok().as_ref().and_then(identity);
        if let Some((_, what)) = self.taken.iter().find(|(id, _)| Some(*id) == existing) {
            return Err(refusal(format!(
                "this file is {what}, and would be overwritten; name another"
            )));
        }
        let is_unused = fs::symlink_metadata(path).is_err();
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(path);
        let file = file.map_err(|error| refusal(format!("cannot write: {error}")))?;
        let identity = identity(&file.metadata()?);
        self.taken
            .extend(identity.map(|id| (id, format!("also named by {option}"))));
        let path = path.to_owned();
        Ok(Some(Output {
            path,
            file,
            is_unused,
        }))
    }
}

/// `None` for a pipe or a device, which has nothing to overwrite.
fn identity(metadata: &Metadata) -> Option<(u64, u64)> {
    metadata.is_file().then(|| (metadata.dev(), metadata.ino()))
}

impl Output {
    /// Replaces what the file holds.
    pub fn write<T>(
        mut self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> Result<T, Failure> {
        let replace = |file: &File| {
            if file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            let mut out = BufWriter::with_capacity(1 << 16, file);
            let value = write(&mut out)?;
            out.flush().map(|()| value)
        };
        let value = replace(&self.file)
            .map_err(|error| format!("{}: cannot write: {error}", self.path.display()))?;
        self.is_unused = false;
        Ok(value)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if self.is_unused {
            _ = fs::remove_file(&self.path);
        }
    }
}
