//! Where a capture comes from, and its readers.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use super::Error;
use super::links::Links;
use crate::capture::{self, Reader, Rereadable, Rotation};
use crate::diagnose::Options;
use crate::report::findings::{Input, terminal};

type Stream<'a> = Box<dyn Read + Send + 'a>;

pub enum Source<'a> {
    File(PathBuf),
    Rotated(Vec<PathBuf>),
    Stream(Stream<'a>),
}

enum Content<'a> {
    Once(Stream<'a>),
    File(File),
    Kept(Rereadable),
    Rotated(Rotation),
}

pub struct Opened<'a> {
    name: String,
    content: Content<'a>,
    form: capture::Options,
}

fn unreadable(message: impl ToString) -> Error {
    Error::Unreadable(terminal::escaped(&message.to_string()))
}

impl<'a> Source<'a> {
    pub fn open(
        self,
        name: String,
        form: capture::Options,
        will_reread: bool,
    ) -> Result<Opened<'a>, Error> {
        let content = match self {
            Source::Rotated(paths) if paths.is_empty() => {
                return Err(Error::Usage("no file is given".to_owned()));
            }
            Source::Rotated(paths) => {
                let rotation = Rotation::of(&paths, &form).map_err(unreadable)?;
                return Ok(Opened {
                    name: rotation.name(),
                    content: Content::Rotated(rotation),
                    form,
                });
            }
            Source::File(path) => capture::open_file(&path).and_then(|file| match will_reread {
                true => Rereadable::of_file(file).map(Content::Kept),
                false => Ok(Content::File(file)),
            }),
            Source::Stream(stream) if will_reread => {
                Rereadable::of_stream(stream).map(Content::Kept)
            }
            Source::Stream(stream) => Ok(Content::Once(stream)),
        };
        let content = content.map_err(|error| unreadable(format!("{name}: {error}")))?;
        Ok(Opened {
            name,
            content,
            form,
        })
    }
}

impl<'a> Opened<'a> {
    pub fn reader(&mut self) -> Result<Reader<'a>, Error> {
        let options = &self.form;
        let of_file = |file| Reader::open_file(file, options, |file| file);
        let reader = match &mut self.content {
            Content::Once(stream) => {
                Reader::open(std::mem::replace(stream, Box::new(io::empty())), options)
            }
            Content::File(file) => (file
                .try_clone()
                .map_err(|error| capture::Error::new(format!("cannot read: {error}"))))
            .and_then(of_file),
            Content::Kept(kept) => kept.rewound().and_then(of_file),
            Content::Rotated(rotation) => Ok(rotation.reader(|file| file)),
        };
        reader.map_err(|error| self.unreadable(error))
    }

    pub fn analyse(&mut self, options: &Options) -> Result<(Links, Input), Error> {
        let mut reader = self.reader()?;
        let links = Links::analyse(&mut reader, options).map_err(|error| self.unreadable(error))?;
        Ok((links, Input::of(reader, self.name.clone())))
    }

    pub fn unreadable(&self, error: capture::Error) -> Error {
        match self.content {
            Content::Rotated(_) => unreadable(error),
            _ => unreadable(format!("{}: {error}", self.name)),
        }
    }
}
