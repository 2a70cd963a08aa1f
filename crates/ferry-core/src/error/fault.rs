//! Each thing that can go wrong: what its message says, and what the user can do about it.

use std::fmt;

use ferry_device::{DeviceAddr, DeviceError, DeviceNum};
use ferry_model::{DecodeError, HostAddr};

use super::subject::Subject;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fault {
    /// `wanted` shares bytes with `mapped` and does not lie inside it.
    Overlap {
        wanted: Subject,
        mapped: Subject,
    },
    /// Two items of one construct share bytes, and neither lies inside the other.
    Aliased {
        first: Subject,
        second: Subject,
    },
    NotPresent(Subject),
    NegativeLength {
        item: Subject,
        bytes: isize,
    },
    NullSection(Subject),
    Undecodable(Subject),
    /// Zero copy: the item has storage of its own, and its pointer, at `slot`, lies in host data that is mapped in place.
    AttachInPlace {
        item: Subject,
        slot: HostAddr,
    },
    /// A warning: only the mapped part was updated.
    UpdatePastMapping {
        wanted: Subject,
        mapped: Subject,
    },
    /// A warning: the mapping was left as it is.
    ExitPastMapping {
        wanted: Subject,
        mapped: Subject,
    },
    NoMemory {
        item: Option<Subject>,
        bytes: usize,
    },
    NoSuchDevice {
        number: i64,
        count: usize,
    },
    /// No device can run the program's images, for these reasons.
    NoDevice(Vec<DeviceError>),
    /// The region's library has no kernel for this device.
    NoKernel {
        name: Option<String>,
        why: Option<DeviceError>,
    },
    Kernel {
        name: String,
        error: DeviceError,
    },
    MissingVariable(String),
    VariableSize {
        name: String,
        host: usize,
        other: usize,
        other_is: &'static str,
    },
    RequiresConflict,
    MapperTooDeep(Option<String>),
    BadFree {
        address: DeviceAddr,
        owner: Option<DeviceNum>,
    },
    NotAssociated {
        address: HostAddr,
        mapped: Option<Subject>,
    },
    Held(Subject),
    /// An argument of an API routine is wrong.
    Argument {
        what: String,
        help: &'static str,
    },
    Decode(DecodeError),
    Device(DeviceError),
}

impl Fault {
    /// The two sides of a conflict, or the one item concerned.
    pub(super) fn subjects(&self) -> Vec<&Subject> {
        match self {
            Self::Overlap { wanted: a, mapped: b }
            | Self::Aliased { first: a, second: b }
            | Self::UpdatePastMapping { wanted: a, mapped: b }
            | Self::ExitPastMapping { wanted: a, mapped: b } => vec![a, b],
            Self::NotPresent(item) | Self::NullSection(item) => vec![item],
            _ => Vec::new(),
        }
    }

    pub fn help(&self) -> Option<&str> {
        Some(match self {
            Self::Overlap { .. } => "map the whole range the first time, or unmap the earlier section before this one",
            Self::Aliased { .. } => "map one section that covers both",
            Self::NotPresent(_) => "map it first, with `target enter data` or `target data`, or drop `present`",
            Self::NegativeLength { .. } => "a section is [start:length], not [start:end]; check the length's value",
            Self::NullSection(_) => "allocate the array before it is mapped, or give the section a length of 0",
            Self::Undecodable(_) => "give each strided member a `target update` of its own",
            Self::AttachInPlace { .. } => "map the pointer and its target in one construct, or run without zero copy",
            Self::UpdatePastMapping { .. } => "shorten the section, or map all of it",
            Self::ExitPastMapping { .. } => "unmap the same section that was mapped",
            Self::NoMemory { .. } => "check the length; map less at a time, or release what is no longer needed",
            Self::NoSuchDevice { .. } => "check the `device` clause, omp_set_default_device and OMP_DEFAULT_DEVICE",
            Self::NoDevice(reasons) => {
                reasons.iter().find_map(DeviceError::help).unwrap_or("build with -fopenmp-targets or --offload-arch")
            }
            Self::NoKernel { why, .. } => why
                .as_ref()
                .and_then(DeviceError::help)
                .unwrap_or("build and link every file that has target regions with the same offload flags"),
            Self::Kernel { error, .. } | Self::Device(error) => return error.help(),
            Self::MissingVariable(_) | Self::VariableSize { .. } => {
                "give the variable one definition, the same in every file and for host and device, and rebuild"
            }
            Self::RequiresConflict => "put the same `requires` directive in every file that has target regions",
            Self::MapperTooDeep(_) => "a mapper cannot follow a cycle; for a very long list, raise `ulimit -s`",
            Self::BadFree { owner: Some(_), .. } => "pass the device number that it was allocated with",
            Self::BadFree { .. } => "free each pointer once, exactly as it was returned",
            Self::NotAssociated { mapped: Some(_), .. } => {
                "only omp_target_associate_ptr's own host pointer will do; a map clause is undone by `target exit data`"
            }
            Self::NotAssociated { .. } => "pass the host pointer that was given to omp_target_associate_ptr",
            Self::Held(_) => "disassociate it after the `ompx_hold` region has ended",
            Self::Argument { help, .. } => help,
            Self::Decode(error) => error.help,
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overlap { wanted, mapped } => write!(f, "{wanted} overlaps the earlier {mapped}, and extends it"),
            Self::Aliased { first, second } => write!(f, "{first} and {second} overlap in part"),
            Self::NotPresent(item) => write!(f, "{item} requires data that is not present on the device"),
            Self::NegativeLength { item, bytes } => write!(f, "{item} has a negative length, {bytes} bytes"),
            Self::NullSection(item) => write!(f, "{item} is a section of a null pointer"),
            Self::Undecodable(item) => write!(f, "the compiler did not say where the strided member in {item} starts"),
            Self::AttachInPlace { item, .. } => {
                write!(f, "{item} has a device copy, and its pointer lies in host data whose address is in use")
            }
            Self::UpdatePastMapping { wanted, mapped } => {
                write!(f, "{wanted} reaches past its mapping, {mapped}; only the mapped part is updated")
            }
            Self::ExitPastMapping { wanted, mapped } => {
                write!(f, "{wanted} reaches past its mapping, {mapped}, which stays mapped and is not copied back")
            }
            Self::NoMemory { item: Some(item), bytes } => write!(f, "no device memory for the {bytes} bytes of {item}"),
            Self::NoMemory { item: None, bytes } => write!(f, "no memory for {bytes} bytes"),
            Self::NoSuchDevice { number, count: 0 } => write!(f, "there is no device {number}, only the host, 0"),
            Self::NoSuchDevice { number, count } => {
                write!(f, "there is no device {number}: the devices are 0 to {}, and the host is {count}", count - 1)
            }
            Self::NoDevice(reasons) => {
                f.write_str("no device can run this program")?;
                reasons.iter().try_for_each(|reason| write!(f, "; {reason}"))
            }
            Self::NoKernel { name, why } => {
                write!(f, "this device has no code for {}", name.as_deref().unwrap_or("the target region"))?;
                why.iter().try_for_each(|why| write!(f, ": {why}"))
            }
            Self::Kernel { name, error } if error.to_string().contains(name) => write!(f, "{error}"),
            Self::Kernel { name, error } => write!(f, "kernel {name} failed: {error}"),
            Self::MissingVariable(name) => write!(f, "the device image lacks the declare target variable {name}"),
            Self::VariableSize { name, host, other, other_is } => {
                write!(f, "the declare target variable {name} has a size of {host} bytes, but {other} in {other_is}")
            }
            Self::RequiresConflict => f.write_str("only some of the program's files require unified_shared_memory"),
            Self::MapperTooDeep(name) => {
                write!(f, "the mappers of {} nest until the stack is full", name.as_deref().unwrap_or("a variable"))
            }
            Self::BadFree { address, owner: Some(owner) } => write!(f, "{address} was allocated on device {owner}"),
            Self::BadFree { address, .. } => write!(f, "{address} is already freed, or was never allocated"),
            Self::NotAssociated { address, mapped: None } => write!(f, "{address} is not associated"),
            Self::NotAssociated { address, mapped: Some(mapped) } => {
                write!(f, "{address} does not start an association: it is mapped by {mapped}")?;
                mapped.position.iter().try_for_each(|position| write!(f, " at {position}"))
            }
            Self::Held(mapped) => write!(f, "{mapped} is held by an `ompx_hold` clause"),
            Self::Argument { what, .. } => f.write_str(what),
            Self::Decode(error) => error.fmt(f),
            Self::Device(error) => error.fmt(f),
        }
    }
}

impl From<DeviceError> for Fault {
    fn from(error: DeviceError) -> Self {
        Self::Device(error)
    }
}

impl From<DecodeError> for Fault {
    fn from(error: DecodeError) -> Self {
        Self::Decode(error)
    }
}
