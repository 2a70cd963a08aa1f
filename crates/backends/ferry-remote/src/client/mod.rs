//! The program's side of the protocol: a back end whose work is done by a server.

mod connection;
mod device;
mod exit;
mod module;
mod notes;
mod queue;
mod request;

pub use connection::forked;
pub use device::{Fit, RemoteDevice};
pub use exit::{Shutdown, after_close, announce_exit, close_all, close_at_exit};
