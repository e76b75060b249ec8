//! I/O on a pipe or a terminal that a signal can interrupt.
//!
//! Our handlers have `SA_RESTART`, so the kernel would restart a blocking `open`, `read` or `write`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use crate::signals::{self, CHECK_INTERVAL};

pub struct InterruptibleFile(File);

impl InterruptibleFile {
    pub fn open_for_reading(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open(path).map(Self)
    }

    /// A FIFO can't be opened for writing until it has a reader.
    pub fn open_for_writing(path: &Path) -> io::Result<Self> {
        let is_fifo = fs::metadata(path)?.file_type().is_fifo();
        let mut options = File::options();
        options.write(true).custom_flags(libc::O_NONBLOCK);
        loop {
            match options.open(path) {
                Err(error) if is_fifo && error.raw_os_error() == Some(libc::ENXIO) => {
                    signals::sleep(CHECK_INTERVAL).map_err(io::Error::other)?;
                }
                opened => return opened.map(Self),
            }
        }
    }

    /// I/O that needn't wait still succeeds after a signal, so that finished rounds can be saved.
    fn when_ready<T>(
        &self,
        event: PollFlags,
        mut operation: impl FnMut(&File) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let mut files = [PollFd::new(self.0.as_fd(), event)];
            match poll(&mut files, CHECK_INTERVAL.as_millis() as u8) {
                Ok(0) | Err(Errno::EINTR) => signals::check().map_err(io::Error::other)?,
                Ok(_) => match operation(&self.0) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    done => return done,
                },
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for InterruptibleFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for InterruptibleFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
