//! The caller's terminal.
//!
//! When it is both stdin and stdout, it goes into raw mode, and the guest's pseudo-terminal edits
//! lines, echoes and makes signals. Otherwise another program of the pipeline may be using it, so
//! it keeps those jobs and the guest's passes bytes through.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use vmpl_wire::plan::{SPECIAL_CODES, TerminalSettings, WindowSize};

/// Restores the terminal when dropped.
pub struct Terminal {
    device: File,
    original: Termios,
    interactive: bool,
    raw: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Interrupt,
    Quit,
    Suspend,
}

impl Terminal {
    pub fn new(device: File, interactive: bool) -> io::Result<Self> {
        Ok(Self {
            original: termios::tcgetattr(&device)?,
            device,
            interactive,
            raw: false,
        })
    }

    pub fn screen(&self) -> io::Result<File> {
        self.device.try_clone()
    }

    pub fn guest_settings(&self) -> TerminalSettings {
        let mut settings = self.original.clone();
        if !self.interactive {
            settings.make_raw();
            // Only a terminal that reads by lines can deliver an end of file.
            settings.local_modes |= LocalModes::ICANON;
        }
        TerminalSettings {
            input_modes: settings.input_modes.bits(),
            output_modes: settings.output_modes.bits(),
            local_modes: settings.local_modes.bits(),
            special_codes: SPECIAL_CODES.map(|index| settings.special_codes[index]),
            size: self.size(),
        }
    }

    pub fn size(&self) -> WindowSize {
        let size = termios::tcgetwinsize(&self.device).map(|size| WindowSize {
            rows: size.ws_row,
            columns: size.ws_col,
            width: size.ws_xpixel,
            height: size.ws_ypixel,
        });
        size.unwrap_or_default()
    }

    /// The bytes that stand for signals while the terminal is raw.
    pub fn keys(&self) -> Vec<(u8, Key)> {
        let keys = [
            (SpecialCodeIndex::VINTR, Key::Interrupt),
            (SpecialCodeIndex::VQUIT, Key::Quit),
            (SpecialCodeIndex::VSUSP, Key::Suspend),
        ];
        let keys = keys.map(|(index, key)| (self.original.special_codes[index], key));
        let enabled = |&(byte, _): &(u8, Key)| self.interactive && byte != 0;
        keys.into_iter().filter(enabled).collect()
    }

    /// Enters raw mode if it is due and we are in the foreground. Says whether it just did.
    pub fn claim(&mut self) -> bool {
        if !self.interactive || self.raw || in_background(&self.device) {
            return false;
        }
        let mut raw = self.original.clone();
        raw.make_raw();
        self.raw = termios::tcsetattr(&self.device, OptionalActions::Now, &raw).is_ok();
        self.raw
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.raw) {
            // This fails only when the terminal has hung up.
            let _ = termios::tcsetattr(&self.device, OptionalActions::Now, &self.original);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.release();
    }
}

pub fn in_background(terminal: impl AsFd) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|group| group != rustix::process::getpgrp())
}
