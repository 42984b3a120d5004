//! The helper that tells the module which pages of each file stay readable.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};
use vmpl_abi::device::MAX_ANSWER_PAGES;
use vmpl_code_map::{CodeMap, PAGE_SIZE, Pages};
use vmpl_device::Sandbox;
use vmpl_error::Error;
use vmpl_policy::{Code, ExecuteOnly};

use super::helper::{Helper, Outbox};

/// A program can make files without end. Later ones are protected all the same, and not listed.
const MAX_FILES: usize = 8192;

#[derive(Debug, Serialize, Deserialize)]
pub struct CodeFile {
    /// `None` if the supervisor may not read it.
    pub file: Option<String>,
    pub code_pages: u32,
    pub protected_pages: u32,
}

/// The files that the sandbox has mapped as code, by the module's numbers.
#[derive(Default)]
pub struct Files {
    pub listed: BTreeMap<u32, CodeFile>,
    pub unlisted: u64,
}

impl Files {
    pub fn path(&self, number: u64) -> Option<&str> {
        self.listed.get(&number.try_into().ok()?)?.file.as_deref()
    }
}

/// It tells of each file, with the module's number for that.
pub type Mapper = Helper<(u32, CodeFile)>;

pub fn start(sandbox: &Sandbox, code: &Code) -> io::Result<Mapper> {
    Mapper::start(c"code-mapper", |outbox| serve(sandbox, code, outbox))
}

impl Files {
    /// Takes the helper's findings. A file is among them before any task has run its code.
    pub fn collect(&mut self, mapper: &Mapper) -> Result<(), Error> {
        for _ in 0..MAX_FILES {
            let Some((number, file)) = mapper.receive()? else {
                break;
            };
            if self.listed.len() < MAX_FILES {
                self.listed.insert(number, file);
            } else {
                self.unlisted += 1;
            }
        }
        Ok(())
    }
}

fn serve(sandbox: &Sandbox, code: &Code, outbox: &Outbox<(u32, CodeFile)>) -> Result<(), Error> {
    let rules = Rules::new(code);
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(sandbox, PollFlags::PRI)], None))
            .map_err(|errno| Error::os("wait for the sandbox", errno.into()))?;
        let Some((number, file)) = sandbox.take_query()? else {
            continue;
        };
        let (found, readable) = rules.decide(file);
        outbox.send(&(number, found));
        let (bitmap, pages) = readable.bitmap();
        sandbox.answer(number, bitmap, pages)?;
    }
}

struct Rules(Code);

impl Rules {
    /// Links are followed now, before the program can change them.
    fn new(code: &Code) -> Self {
        let mut code = code.clone();
        for exception in &mut code.readable {
            if let Ok(path) = fs::canonicalize(&exception.file) {
                exception.file = path.to_string_lossy().into_owned();
            }
        }
        Self(code)
    }

    /// A file that we may not read is protected whole: its owner wants it unread.
    fn decide(&self, file: Option<File>) -> (CodeFile, Pages) {
        let path = file.as_ref().and_then(path_of);
        let size = file.as_ref().and_then(|file| file.metadata().ok());
        let size = size.map_or(0, |metadata| metadata.len());
        let size = size.min(u64::from(MAX_ANSWER_PAGES) * PAGE_SIZE);
        let mut map = match (file, self.0.execute_only) {
            (Some(file), ExecuteOnly::Auto) => CodeMap::auto(&file, size),
            (Some(file), _) => CodeMap::strict(&file, size),
            (None, _) => CodeMap::strict(&[][..], 0),
        };
        let exceptions = self.0.readable.iter();
        for exception in exceptions.filter(|it| Some(&it.file) == path.as_ref()) {
            let range = exception.range.clone();
            map.readable.insert(range.unwrap_or(0..size));
        }
        let found = CodeFile {
            file: path,
            code_pages: map.code.count(),
            protected_pages: map.protected(),
        };
        (found, map.readable)
    }
}

fn path_of(file: &File) -> Option<String> {
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    Some(path.to_string_lossy().into_owned())
}

#[cfg(test)]
mod tests {
    use vmpl_policy::Readable;

    use super::*;

    #[test]
    fn an_exception_opens_whole_pages_of_the_file_that_it_leads_to() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        for name in ["named", "other"] {
            fs::write(path(name), [0xc3; 4 * PAGE_SIZE as usize]).unwrap();
        }
        std::os::unix::fs::symlink("named", path("link")).unwrap();
        let readable = |range, name| {
            let file = path("link").to_str().unwrap().to_owned();
            let rules = Rules::new(&Code {
                execute_only: ExecuteOnly::Strict,
                readable: vec![Readable { file, range }],
                ..Code::default()
            });
            rules.decide(File::open(path(name)).ok()).1.bitmap().0[0]
        };
        assert_eq!(readable(Some(0x1fff..0x3000), "named"), 0b0110);
        assert_eq!(readable(Some(0x3000..u64::MAX), "named"), 0b1000);
        assert_eq!(readable(None, "named"), 0b1111);
        assert_eq!(readable(None, "other"), 0);
    }
}
