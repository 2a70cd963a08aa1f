//! Folders whose contents no other user can replace. Code is loaded from them.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use uzers::os::unix::GroupExt;

use crate::carried;

pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Whether `owner` is this user or the system. In a container without privileges, root's files have some other number.
pub fn is_trusted(owner: u32) -> bool {
    owner == user() || owner == 0 || fs::metadata("/").is_ok_and(|root| root.uid() == owner)
}

/// Makes `folder` if need be, and returns its path without links, which others might redirect.
pub fn folder(folder: &Path) -> Result<PathBuf> {
    if !folder.exists() {
        // Nothing is made in a place that would be refused, such as a user's home under `sudo`.
        check_ancestors(&folder.ancestors().find_map(|it| it.canonicalize().ok()).context("it has no root")?)?;
        carried::make_folder(folder)?;
    }
    let folder = folder.canonicalize()?;
    check_ancestors(&folder)?;
    let found = folder.metadata()?;
    ensure!(found.uid() == user() && !others_can_write(&folder, &found), "{} is not yours alone", folder.display());
    Ok(folder)
}

/// Whoever can write to any folder on the way can swap what is below it, unless the folder is sticky like `/tmp`.
fn check_ancestors(path: &Path) -> Result<()> {
    for folder in path.ancestors() {
        let found = folder.symlink_metadata()?;
        let is_closed = Mode::from_raw_mode(found.mode()).contains(Mode::SVTX) || !others_can_write(folder, &found);
        ensure!(is_closed && is_trusted(found.uid()), "another user could change {}", folder.display());
    }
    Ok(())
}

fn others_can_write(path: &Path, found: &Metadata) -> bool {
    let mode = Mode::from_raw_mode(found.mode());
    // With an access control list, the group's bits also stand for whoever that names.
    let has_acl = || rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0_u8; 0]).is_ok();
    mode.contains(Mode::WOTH) || mode.contains(Mode::WGRP) && (!is_own_group(found.gid()) || has_acl())
}

/// Many systems give each user a group of the same name, and a umask that lets that group write.
fn is_own_group(gid: u32) -> bool {
    let Some((account, group)) = uzers::get_user_by_uid(user()).zip(uzers::get_group_by_gid(gid)) else { return false };
    let mut names = group.members().iter().map(AsRef::as_ref).chain([group.name()]);
    account.primary_group_id() == gid && names.all(|name| name == account.name())
}
