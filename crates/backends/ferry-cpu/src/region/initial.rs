//! The control variables that a region starts with.
//!
//! The program may have changed its own by now, so these come from the environment, as libomp's did. libomp could be
//! asked on a new thread, but such a thread can neither end (that stops the `nowait` helpers) nor stay (that breaks
//! `omp_pause_hard`). libomp has already warned of any value that it could not read.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::libomp;
use super::queries::get_level;

/// `omp_sched_t`.
const SCHEDULES: [(&str, c_int); 4] = [("static", 1), ("dynamic", 2), ("guided", 3), ("auto", 4)];
const MONOTONIC: c_int = c_int::MIN;
/// `omp_proc_bind_t`.
const BINDINGS: [(&str, c_int); 4] = [("primary", 2), ("master", 2), ("close", 3), ("spread", 4)];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Initial {
    pub threads: Option<c_int>,
    dynamic: c_int,
    max_active_levels: c_int,
    schedule: (c_int, c_int),
    pub cores: c_int,
    pub threads_by_level: ByLevel,
    pub binding_by_level: ByLevel,
}

/// A variable that lists a value for each level of nesting, as `OMP_NUM_THREADS=4,2` does. libomp counts those levels
/// from the program's start, and a region counts them from its own. It is empty unless there are several values.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ByLevel(Vec<c_int>);

impl ByLevel {
    fn read(text: &str, value: impl Fn(&str) -> Option<c_int>) -> Self {
        let values: Option<Vec<_>> = text.split(',').map(value).collect();
        Self(values.filter(|values| values.len() > 1).unwrap_or_default())
    }

    /// The value at the calling thread's level, if the list is that long.
    #[inline]
    pub fn listed(&self) -> Option<c_int> {
        if self.0.is_empty() { None } else { self.0.get(get_level() as usize).copied() }
    }

    /// As [`listed`](Self::listed), but the last value serves all deeper levels.
    #[inline]
    pub fn inherited(&self) -> Option<c_int> {
        self.listed().or(self.0.last().copied())
    }
}

impl Initial {
    pub fn get() -> &'static Self {
        static INITIAL: OnceLock<Initial> = OnceLock::new();
        // This enters the dynamic loader, so threads race to it instead of waiting for each other.
        INITIAL.get().unwrap_or_else(|| {
            // A library's constructor may offload, and the loader is then locked against the region's other threads.
            ferry_libomp::look_up_all();
            let initial = Self::read(|name| std::env::var(name).ok(), libomp!(omp_get_num_procs()));
            INITIAL.get_or_init(|| initial)
        })
    }

    fn read(variable: impl Fn(&str) -> Option<String>, cores: c_int) -> Self {
        let [threads, binding, dynamic, nested, levels, schedule] =
            ["OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_DYNAMIC", "OMP_NESTED", "OMP_MAX_ACTIVE_LEVELS", "OMP_SCHEDULE"]
                .map(|name| variable(name).unwrap_or_default().to_lowercase().replace(char::is_whitespace, ""));
        let is_on = |text: &str| matches!(text.trim_matches('.'), "1" | "t" | "true" | "on" | "y" | "yes");
        let positive = |text: &str| text.parse().ok().filter(|&number: &c_int| number > 0);
        let nests = if nested.is_empty() { threads.contains(',') || binding.contains(',') } else { is_on(&nested) };

        let (modifier, schedule) = schedule.split_once(':').unwrap_or(("", &schedule));
        let (kind, chunk) = schedule.split_once(',').unwrap_or((schedule, ""));
        let named = |names: &[(&str, c_int)], text: &str| names.iter().find(|it| it.0 == text).map(|it| it.1);
        let kind = named(&SCHEDULES, kind).unwrap_or(1);
        let modifier = if modifier == "monotonic" { MONOTONIC } else { 0 };
        Self {
            threads: threads.split(',').next().and_then(positive),
            dynamic: is_on(&dynamic).into(),
            max_active_levels: levels.parse().ok().filter(|&it| it >= 0).unwrap_or(if nests { c_int::MAX } else { 1 }),
            schedule: (kind | modifier, positive(chunk).unwrap_or((kind != 1).into())),
            cores,
            threads_by_level: ByLevel::read(&threads, positive),
            binding_by_level: ByLevel::read(&binding, |text| named(&BINDINGS, text)),
        }
    }

    /// Each setter makes libomp save its state, so only what differs is set.
    pub fn restore(&self, active_level: c_int, threads: c_int) {
        if libomp!(omp_get_max_threads()) != threads {
            libomp!(omp_set_num_threads(threads));
        }
        if libomp!(omp_get_dynamic()) != self.dynamic {
            libomp!(omp_set_dynamic(self.dynamic));
        }
        let max_active_levels = self.max_active_levels.saturating_add(active_level);
        if libomp!(omp_get_max_active_levels()) != max_active_levels {
            libomp!(omp_set_max_active_levels(max_active_levels));
        }
        let (mut kind, mut chunk) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { libomp!(omp_get_schedule(&mut kind, &mut chunk)) };
        if (kind, chunk) != self.schedule {
            libomp!(omp_set_schedule(self.schedule.0, self.schedule.1));
        }
    }
}

#[test]
fn the_environment_is_read_as_libomp_reads_it() {
    let read = |pairs: &[(&str, &str)]| {
        Initial::read(|name| pairs.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string()), 6)
    };
    let (threads_by_level, binding_by_level) = Default::default();
    let unset = Initial {
        threads: None,
        dynamic: 0,
        max_active_levels: 1,
        schedule: (1, 0),
        cores: 6,
        threads_by_level,
        binding_by_level,
    };
    assert_eq!(read(&[]), unset);
    assert_eq!(read(&[("OMP_NUM_THREADS", "-3"), ("OMP_SCHEDULE", "fast"), ("OMP_MAX_ACTIVE_LEVELS", "x")]), unset);
    assert_eq!(
        read(&[("OMP_NUM_THREADS", " 4, 2"), ("OMP_DYNAMIC", "TRUE"), ("OMP_SCHEDULE", "monotonic: Guided , 5")]),
        Initial {
            threads: Some(4),
            dynamic: 1,
            max_active_levels: c_int::MAX,
            schedule: (3 | MONOTONIC, 5),
            threads_by_level: ByLevel(vec![4, 2]),
            ..unset
        }
    );
    assert_eq!(read(&[("OMP_PROC_BIND", "Spread, close")]).binding_by_level, ByLevel(vec![4, 3]));
    assert_eq!(read(&[("OMP_NESTED", "true"), ("OMP_MAX_ACTIVE_LEVELS", "3")]).max_active_levels, 3);
}
