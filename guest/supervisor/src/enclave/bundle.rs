//! What the server does for a bundle besides: it keeps the door, fetches evidence, and tells the operator
//! how far the bundle has come.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use vmpl_bundle::{Head, Manifest};
use vmpl_confine::{FileAccess, Grant};
use vmpl_enclave::{Door, Entrances};
use vmpl_evidence::{Evidence, Nonce};
use vmpl_handoff::attester::{self, Sockets};
use vmpl_outside::{BUNDLE_PATH, Errno, Notice, Question, Report};
use vmpl_process::exit;
use vmpl_process::message::say;
use vmpl_server::{Server, Supervisor};
use vmpl_wire::plan;

use super::reports::Reporter;

/// A kernel that finds more must not flood the terminal.
const MAX_COMPLAINTS: usize = 32;

pub struct Bundle {
    plan: plan::Bundle,
    manifest: Manifest,
    attester: Arc<Attester>,
    /// With the address that the operator knows it by.
    door: Option<(Arc<Door>, SocketAddr)>,
    /// The signals that are the program's at present.
    signals: Arc<AtomicU64>,
}

/// One question at a time.
struct Attester(Mutex<UnixStream>);

impl Attester {
    fn gather(&self, nonce: &Nonce) -> Result<Evidence, String> {
        let socket = self.0.lock().expect("a panic ends the process");
        Evidence::parse(attester::ask(&socket, &nonce.0)?.as_bytes())
    }
}

impl Bundle {
    pub fn new(plan: plan::Bundle, sockets: Sockets<OwnedFd>) -> io::Result<Self> {
        let manifest = Head::parse(&plan.head).map_err(io::Error::other)?.manifest;
        let attester = Arc::new(Attester(Mutex::new(sockets.attester.into())));
        let door = |listener: TcpListener| {
            let (address, attester) = (listener.local_addr()?, attester.clone());
            let door = Door::new(listener, Box::new(move |nonce| attester.gather(nonce)))?;
            io::Result::Ok((door, plan.published.unwrap_or(address)))
        };
        Ok(Self {
            door: sockets.listener.map(Into::into).map(door).transpose()?,
            plan,
            manifest,
            attester,
            signals: Arc::default(),
        })
    }

    pub fn head(&self) -> Vec<u8> {
        self.plan.head.clone()
    }

    /// All the files that the server may use.
    pub fn grants(&self) -> Vec<Grant> {
        let grant = |path: &OsString, access| Grant {
            path: path.clone(),
            name: None,
            access,
            optional: false,
        };
        let directories = self.plan.directories.iter();
        let directories = directories.map(|it| grant(it, FileAccess::Write));
        let own = grant(&self.plan.path, FileAccess::Read);
        directories.chain([own]).collect()
    }

    pub fn mount(&self, server: &mut Server) {
        server.mount(BUNDLE_PATH.as_bytes(), self.plan.path.as_bytes());
        for (inside, outside) in self.manifest.mounts().zip(&self.plan.directories) {
            server.mount(inside, outside.as_bytes());
        }
    }

    pub fn entrances(&self) -> Entrances {
        Entrances {
            door: self.door.as_ref().map(|it| it.0.clone()),
            signals: Some(self.signals.clone()),
        }
    }

    pub fn is_sealed(&self) -> bool {
        self.manifest.sealed.is_some()
    }

    /// Says why the first exec has failed, and returns the status to exit with.
    pub fn explain(&self, error: &io::Error) -> u8 {
        let (status, reason) = match error.kind() {
            io::ErrorKind::NotFound => (
                exit::NOT_FOUND,
                "the bundle lacks it or its interpreter".to_owned(),
            ),
            _ => (exit::CANNOT_RUN, error.to_string()),
        };
        let program = shown(&self.manifest.program);
        say(format_args!("cannot run the bundle's {program}: {reason}"));
        status
    }
}

fn shown(path: &[u8]) -> impl std::fmt::Display {
    OsStr::from_bytes(path).display()
}

/// To a tenth, which is left out if it is 0.
fn mib(bytes: u64) -> String {
    let text = format!("{:.1}", bytes as f64 / f64::from(1 << 20));
    format!("{} MiB", text.trim_end_matches(".0"))
}

fn why_unopened(errno: Errno) -> String {
    match errno.0.into() {
        libc::EAGAIN => "another run is using it".into(),
        libc::EPROTONOSUPPORT => "it has the format of a later vmpl".into(),
        other => io::Error::from_raw_os_error(other).to_string(),
    }
}

/// Takes what is for the operator out of the kernel's reports.
pub struct Herald {
    bundle: Arc<Bundle>,
    reporter: Reporter,
    complaints: HashSet<String>,
}

impl Herald {
    pub fn new(bundle: Arc<Bundle>, reporter: Reporter) -> Self {
        Self {
            bundle,
            reporter,
            complaints: HashSet::new(),
        }
    }

    fn complain(&mut self, message: String) {
        if self.complaints.len() < MAX_COMPLAINTS && self.complaints.insert(message.clone()) {
            say(message);
        }
    }

    fn announce(&mut self, notice: Notice) {
        let Bundle {
            manifest,
            attester,
            door,
            signals,
            ..
        } = &*self.bundle;
        let address = door.as_ref().map_or(String::new(), |it| it.1.to_string());
        match notice {
            Notice::Attested => {
                // The operator should hear of a failure first. And an emulator makes its root
                // certificate only for the first report, while a visitor needs it beforehand.
                if let Some(Err(why)) = door.as_ref().map(|_| attester.gather(&Nonce([0; 64]))) {
                    say(format_args!("visitors may get no evidence: {why}"));
                }
                if let Some(Err(error)) = door.as_ref().map(|it| it.0.clone().open()) {
                    say(format_args!("cannot listen on {address}: {error}"));
                    vmpl_process::exit_child(exit::FAILURE);
                }
                match manifest.secrets.is_empty() {
                    true => signals.store(manifest.signals, Relaxed),
                    false => say(format_args!("waiting for the secrets on {address}")),
                }
            }
            Notice::Provisioned => {
                signals.store(manifest.signals, Relaxed);
                if !manifest.secrets.is_empty() {
                    say("the secrets are in, and the program starts");
                }
            }
            Notice::Serving {
                shared,
                each,
                cloning,
            } => {
                // Nothing from outside reaches a clone.
                signals.store(0, Relaxed);
                let clients = manifest.sealed.map_or(0, |it| it.clients);
                say(format_args!(
                    "serving on {address}: {clients} client{} at once; {} shared, {} for each; \
                     a clone takes {:.1} ms",
                    if clients == 1 { "" } else { "s" },
                    mib(shared),
                    mib(each),
                    cloning as f64 / 1e6
                ));
            }
            Notice::Changed(path) => self.complain(format!(
                "{} is not what the bundle was built with: the bundle's file is changed or damaged",
                shown(path)
            )),
            Notice::Damaged(path) => self.complain(format!(
                "the encrypted directory {} has been changed or damaged, and gives EIO there",
                shown(path)
            )),
            Notice::Unopened(path, errno) => self.complain(format!(
                "cannot open the encrypted directory {}: {}",
                shown(path),
                why_unopened(errno)
            )),
            Notice::Missed(_) => {}
        }
    }
}

impl Supervisor for Herald {
    fn report(&mut self, report: Report, payload: Vec<u8>, may_ask: bool) -> Option<Question> {
        match report {
            // The supervisor keeps those, since it outlives the server.
            Report::Notice(notice) if !matches!(notice, Notice::Missed(_)) => {
                self.announce(notice);
                None
            }
            _ => self.reporter.report(report, payload, may_ask),
        }
    }

    fn attest(&mut self, signature: [u8; 64]) -> io::Result<Vec<u8>> {
        match self.bundle.attester.gather(&Nonce(signature)) {
            Ok(evidence) => Ok(evidence.with_statement(signature).to_json().into()),
            Err(why) => {
                self.complain(format!("the program gets no evidence: {why}"));
                Err(io::Error::from_raw_os_error(libc::EIO))
            }
        }
    }
}
