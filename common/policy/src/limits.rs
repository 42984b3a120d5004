//! The `[limits]` and `[speed]` sections.

use std::time::Duration;

use crate::units::{Size, SizeError, time_with_unit};
use crate::value::{Result, Value};

/// Linux has no more process ids.
const MAX_TASKS: u32 = 1 << 22;
const MAX_POOL: u64 = 64 << 20;

/// None is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    pub wall_time: Option<Duration>,
    pub tasks: Option<u32>,
    pub cpu_time: Option<Duration>,
    /// The bytes that may be written to files.
    pub disk: Option<u64>,
}

impl Limits {
    /// Whether a sandbox under these gets a cgroup.
    pub fn need_cgroup(&self) -> bool {
        self.memory.is_some() || self.tasks.is_some()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speed {
    /// `None` leaves it to [`crate::Policy::has_hotcalls`].
    pub hotcalls: Option<bool>,
    /// In bytes, at most 64 MiB.
    pub memory_pool: u64,
}

impl Speed {
    /// With no fast path that a policy can turn off.
    pub const PLAIN: Self = Self {
        hotcalls: Some(false),
        memory_pool: 0,
    };
}

pub(crate) fn limits(section: Value) -> Result<Limits> {
    let keys = ["memory", "wall_time", "tasks", "cpu_time", "disk"];
    let [memory, wall_time, tasks, cpu_time, disk] =
        section.table()?.fields("in [limits]", keys)?;
    let memory = memory.map(|value| match size(value)? {
        0 => Err(value.mistake("nothing can run in no memory; for no limit, leave `memory` out")),
        bytes => Ok(bytes),
    });
    let disk = disk.map(|value| match size(value)? {
        0 => {
            Err(value.mistake("to forbid all writing, use [files]; for no limit, leave `disk` out"))
        }
        bytes => Ok(bytes),
    });
    let tasks = tasks.map(|value| {
        let count = value.integer().and_then(|count| count.try_into().ok());
        let count = count.filter(|count| (1..=MAX_TASKS).contains(count));
        count.ok_or_else(|| value.expected(&format!("an integer from 1 to {MAX_TASKS}")))
    });
    Ok(Limits {
        memory: memory.transpose()?,
        wall_time: wall_time.map(time).transpose()?,
        tasks: tasks.transpose()?,
        cpu_time: cpu_time.map(time).transpose()?,
        disk: disk.transpose()?,
    })
}

pub(crate) fn speed(section: Value) -> Result<Speed> {
    let keys = ["hotcalls", "memory_pool"];
    let [hotcalls, pool] = section.table()?.fields("in [speed]", keys)?;
    let pool = pool.map(|value| match size(value)? {
        bytes @ ..=MAX_POOL => Ok(bytes),
        _ => Err(value.expected(&format!("at most {}", Size(MAX_POOL)))),
    });
    Ok(Speed {
        hotcalls: hotcalls.map(Value::boolean).transpose()?,
        memory_pool: pool.unwrap_or(Ok(0))?,
    })
}

pub(crate) fn size(value: Value) -> Result<u64> {
    match value.string().unwrap_or_default().parse() {
        Ok(Size(bytes)) => Ok(bytes),
        Err(SizeError::Expected(wanted)) => Err(value.expected(wanted)),
        Err(error) => Err(value.mistake(error.to_string())),
    }
}

pub(crate) fn time(value: Value) -> Result<Duration> {
    // In version 1 of the format, units have no case: "5M" is five minutes.
    let text = value.string().unwrap_or_default();
    time_with_unit(text).map_err(|wanted| value.expected(wanted))
}
