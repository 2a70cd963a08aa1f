//! The exported functions. Pointers are taken on trust, as the real driver takes them.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the driver's own signatures")]

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::error::{Result, misuse};

/// Exports each function, with `driver` as the name of the locked state.
macro_rules! api {
    ($driver:ident; $(fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),*) $body:block)*) => {
        $(api!(@names $driver [$name $($alias)*] ($($argument: $type),*) $body);)*

        /// A function may leave out the last parameters, if it ignores them.
        #[test]
        fn signatures_agree_with_the_header() {
            let mut claims = ferry_tests::cuda_header::Claims::default();
            $(for name in [stringify!($name) $(, stringify!($alias))*] {
                claims.starts_with(name, &[$((stringify!($type), size_of::<$type>())),*], super::header::TYPES);
            })*
            claims.check().unwrap();
        }
    };
    (@names $driver:ident [$($name:ident)*] $arguments:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $arguments -> std::ffi::c_int {
            $crate::call(stringify!($name), |#[allow(unused_variables)] $driver| $body)
        }
    )*};
}

mod copies;
mod devices;
#[cfg(test)]
mod header;
mod kernels;
mod memory;
mod streams;

type Out<'a, T> = &'a mut MaybeUninit<T>;

fn give<T>(out: Out<'_, T>, value: T) -> Result<()> {
    out.write(value);
    Ok(())
}

/// LLVM's runtime insists on finding these, but the tests give it no cause to call them.
macro_rules! unmodelled {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> c_int {
            crate::call(stringify!($name), |_| misuse!("the stand-in does not model this call"))
        }
    )*};
}

unmodelled! {
    cuStreamAddCallback cuMemAllocAsync cuMemFreeAsync
    cuMemPrefetchAsync cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuMemsetD16Async cuMemsetD32Async cuMemsetD2D8Async cuMemsetD2D16Async cuMemsetD2D32Async
    cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease cuMemMap cuMemUnmap cuMemSetAccess
}
