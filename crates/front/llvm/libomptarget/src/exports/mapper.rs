//! The calls that a running `declare mapper` function makes.

use std::ffi::c_char;

use ferry_abi::{Expansion, MapType};
use ferry_core::{Error, Fault};
use ferry_model::HostAddr;

use ferry_sys::stack;

use crate::policy;

/// Enough stack to report an error.
const STACK_MARGIN: usize = 64 << 10;

/// Compiled mappers add this to their `MEMBER_OF` fields. Membership comes from addresses here, so it need not count.
pub extern "C" fn __tgt_mapper_num_components(_: &Expansion<'_>) -> i64 {
    0
}

pub unsafe extern "C" fn __tgt_push_mapper_component(
    expansion: &mut Expansion<'_>,
    base: HostAddr,
    begin: HostAddr,
    size: i64,
    flags: MapType,
    name: *const c_char,
) {
    // Nested mappers call each other directly, so only the stack shows how deep they are.
    let here = HostAddr::of(&raw const flags);
    if HostAddr::of(expansion).since(here) > STACK_MARGIN && here.0 < stack::floor() + STACK_MARGIN {
        let (name, location) = expansion.subject();
        policy::fatal(Error::from(Fault::MapperTooDeep(name.expression())).at(location));
    }
    // SAFETY: the mapper's own arguments.
    unsafe { expansion.push(base, begin, size, flags, name) }
}
