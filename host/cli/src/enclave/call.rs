//! `vmpl enclave call`: attests a sealed service, sends it stdin, and gives back its output and its status.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::PollFlags;
use vmpl_bundle::{MAX_MESSAGE, QUANTUM_AND_TIME};
use vmpl_channel::visitor::Reply;
use vmpl_channel::{Answer, Purpose, REQUEST_HEADER, ReplyHeader, ending};
use vmpl_files::blocking::{Blocking, wait_for};
use vmpl_process::exit;
use vmpl_process::message::say;

use super::visit::{self, Visit, by_enclave, random};

pub type Args = visit::Args;

/// What the kernel allows for a request of `len` bytes.
fn transfer_time(len: usize) -> Duration {
    Duration::from_secs(30 + (len >> 17) as u64)
}

fn check_size(input: &[u8], limit: u32) -> Result<()> {
    ensure!(
        input.len() <= limit as usize,
        "the request is too large: the service takes at most {limit} bytes"
    );
    Ok(())
}

fn read_stdin(most: u64) -> io::Result<Vec<u8>> {
    let (mut stdin, mut input) = (io::stdin().take(most), Vec::new());
    loop {
        match stdin.read_to_end(&mut input) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                wait_for(io::stdin(), PollFlags::IN)?
            }
            result => return result.map(|_| input),
        }
    }
}

pub fn main(args: Args) -> Result<u8> {
    let visit = Visit::prepare(args)?;
    let limit = match &visit.manifest {
        Some(manifest) => {
            let sealed = manifest
                .sealed
                .context("the bundle is not a sealed service: it has no [enclave.sealed]")?;
            sealed.request
        }
        None => MAX_MESSAGE,
    };
    // Before the connection, so that neither a turn is held up nor the input's pace shown.
    let mut input = read_stdin(u64::from(limit) + 1).context("cannot read stdin")?;
    check_size(&input, limit)?;

    let address = &visit.address;
    let (mut channel, answer) = visit.open(Purpose::Sealed, &random()?)?;
    let (request, reply, time) = match answer {
        Answer::Sealed {
            request,
            reply,
            time,
        } if request.max(reply) <= MAX_MESSAGE && QUANTUM_AND_TIME.contains(&time) => {
            (request, reply, Duration::from_nanos(time))
        }
        Answer::Refused(why) => bail!("the enclave at {address} refuses: {}", by_enclave(why)),
        _ => bail!("the enclave at {address} gave an answer that no service gives"),
    };
    check_size(&input, request)?;
    input.splice(..0, (input.len() as u32).to_le_bytes());
    input.resize(REQUEST_HEADER + request as usize, 0);

    let reply_len = size_of::<ReplyHeader>() + reply as usize;
    channel.allow(transfer_time(input.len()));
    channel
        .send(&input)
        .with_context(|| format!("cannot send the request to {address}"))?;
    // The request may still be on its way, and the guest's clock may be slow.
    channel.allow(transfer_time(input.len() + reply_len) + 2 * time);
    drop(input);
    let whole = channel.receive(reply_len);
    let parsed = whole.and_then(|it| Ok(Reply::parse(&it)?));
    let parsed = parsed.with_context(|| format!("{address} gave no reply"))?;

    pass_on(io::stdout(), &parsed.stdout).context("cannot write to stdout")?;
    pass_on(io::stderr(), &parsed.stderr).context("cannot write to stderr")?;
    Ok(conclude(&parsed, reply, time))
}

/// A reader that has had enough is no failure.
fn pass_on(stream: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    match Blocking(stream).write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// The exit status. Any but the service's own comes with a message.
fn conclude(reply: &Reply, size: u32, time: Duration) -> u8 {
    let (status, how) = match (reply.ending, u8::try_from(reply.status)) {
        (ending::EXITED, Ok(code)) => return code,
        (ending::SIGNALED, Ok(signal @ 1..=64)) => (
            exit::signaled(signal.into()),
            format!("was killed by signal {signal}"),
        ),
        (ending::OVER_TIME, _) => (exit::TIMED_OUT, format!("ran over its time of {time:?}")),
        (ending::OUT_OF_MEMORY, _) => (exit::signaled(libc::SIGKILL), "ran out of memory".into()),
        (ending::KILLED_BY_POLICY, _) => {
            (exit::KILLED_BY_POLICY, "was killed by its policy".into())
        }
        (ending::REPLY_TOO_LARGE, _) => (
            exit::FAILURE,
            format!("wrote more than the {size} bytes that its reply can have"),
        ),
        (ending::REQUEST_TOO_LARGE, _) => (exit::FAILURE, "found the request too large".into()),
        _ => (exit::FAILURE, "could not serve the request".into()),
    };
    say(format_args!("the service {how}"));
    status
}
