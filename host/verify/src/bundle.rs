//! The checks that say which bundle a guest runs. They mean something only together with all the others.

use vmpl_abi::enclave::Service;
use vmpl_channel::visitor::is_from_program;

use crate::verify::judge;
use crate::{Check, Evidence, Finding, Nonce};

#[derive(Clone, Copy)]
pub struct ExpectedBundle {
    pub identity: [u8; 32],
    pub allow_debug: bool,
    pub origin: Origin,
}

/// Who has asked for the evidence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The bundle's program, for bytes of its own. Those stand in the place of the verifier's nonce.
    Program,
    /// Linux, for a visitor. That proves the kernel's keys, and says nothing of who has sent the evidence.
    Linux,
}

impl ExpectedBundle {
    /// The enclave of a worker's job, which has no bundle.
    pub const WORKER: Self = Self {
        identity: Service::WORKER,
        allow_debug: false,
        origin: Origin::Linux,
    };

    pub fn is_worker(&self) -> bool {
        self.identity == Service::WORKER
    }

    /// What the report must have been made for.
    pub(crate) fn report_nonce(&self, evidence: &Evidence, nonce: Nonce) -> Nonce {
        match (self.origin, evidence.statement) {
            (Origin::Program, Some(statement)) => Nonce(statement.0),
            _ => nonce,
        }
    }

    pub(crate) fn check(&self, evidence: &Evidence, nonce: &Nonce) -> Vec<Check> {
        let check = |name, finding| Check { name, finding };
        let service = match evidence.service() {
            Ok(service) => service,
            Err(why) if self.is_worker() => {
                let why = format!("it is no worker that `vmpl worker` has started ({why})");
                return vec![check("bundle", Finding::Failure(why))];
            }
            Err(why) => return vec![check("bundle", Finding::Failure(why.into()))],
        };
        let mut checks = vec![
            check("bundle", self.check_identity(&service)),
            check("tracing", self.check_tracing(&service)),
        ];
        if self.origin == Origin::Program {
            let finding = check_statement(&service, evidence, nonce);
            checks.push(check("statement", finding));
        }
        checks
    }

    fn check_identity(&self, service: &Service) -> Finding {
        let [found, wanted] = [service.identity, self.identity].map(hex::encode);
        let bad = match service.identity {
            _ if self.is_worker() => format!("it is no worker: it runs the bundle {found}"),
            Service::WORKER => "it is a worker, for `vmpl run --on`, and runs no bundle".into(),
            _ => format!("the guest runs another bundle: {found}, not {wanted}"),
        };
        judge(service.identity == self.identity, found, bad)
    }

    fn check_tracing(&self, service: &Service) -> Finding {
        let why = "it is a debug bundle, whose memory Linux may read";
        match (service.flags & Service::DEBUG != 0, self.allow_debug) {
            (false, _) => Finding::Ok("Linux may not trace the program".into()),
            (true, true) => Finding::Warning(format!("{why}; it passes by --allow-debug")),
            (true, false) => Finding::Failure(format!("{why}; --allow-debug accepts that")),
        }
    }
}

/// Linux can have any nonce attested, so only the kernel's signature shows that the program chose these bytes.
fn check_statement(service: &Service, evidence: &Evidence, data: &Nonce) -> Finding {
    let Some(statement) = evidence.statement else {
        let why =
            "there is none, so this is not from the program: root can get it with `vmpl attest`";
        return Finding::Failure(why.into());
    };
    judge(
        is_from_program(service, &data.0, &statement.0),
        "the program wrote these bytes to /dev/attestation",
        "the enclave kernel did not sign these bytes for the program",
    )
}
