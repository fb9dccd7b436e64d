//! A `model_dir` on mounts that lack system calls. A seccomp filter gives their answers.
#![cfg(target_os = "linux")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long};

use crate::harness::*;

/// System calls that do nothing and give this errno.
type Mount = &'static [(c_long, i32)];

/// Each process is as on a machine of its own: it gets every lock, and no other sees that.
const GCSFUSE: Mount = &[
    (libc::SYS_renameat2, libc::EINVAL),
    (libc::SYS_linkat, libc::ENOSYS),
    (libc::SYS_flock, 0),
];
const CRAY_DVS: Mount = &[(libc::SYS_renameat2, libc::EINVAL), (libc::SYS_flock, 524)];
/// What the kernel itself says for a file system without hard links.
const NO_LINKS: Mount = &[
    (libc::SYS_renameat2, libc::EINVAL),
    (libc::SYS_linkat, libc::EPERM),
];

fn on(mount: Mount, mut command: Command) -> Command {
    let instruction = |code: u32, k: u32, jf: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    // The call's number is the first word of what the filter sees.
    let mut filter = vec![instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &(call, errno) in mount {
        let answer = libc::SECCOMP_RET_ERRNO | errno as u32;
        filter.push(instruction(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
        filter.push(instruction(BPF_RET | BPF_K, answer, 0));
    }
    filter.push(instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let install = move || {
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        let mode = c_long::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the kernel only reads `program` and the filter, which outlive the calls.
        let is_installed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, mode, &program) == 0
        };
        (is_installed.then_some(())).ok_or_else(io::Error::last_os_error)
    };
    // SAFETY: between fork and exec the closure makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(install) };
    command
}

fn on_each_mount(test: impl Fn(Mount, &Folder) + Sync) {
    std::thread::scope(|scope| {
        for mount in [GCSFUSE, CRAY_DVS, NO_LINKS] {
            let test = &test;
            scope.spawn(move || test(mount, &Folder::new()));
        }
    });
}

#[test]
fn a_job_trains_prunes_and_resumes() {
    on_each_mount(|mount, folder| {
        let job = folder.counting_job(20);
        let mut run = on(mount, folder.gradwell(&job));
        run.set("checkpoint.every_steps=10 checkpoint.keep=2");
        run.exits(0);
        run.set("train.epochs=4").exits(0).said("resuming from");
        folder.assert_each_row_counted(4);
        let names = |pattern| glob::glob(folder.path(pattern).to_str().unwrap()).unwrap();
        assert_eq!(names("model/checkpoints/*").count(), 2);
        assert_eq!(names("model/**/.*-*").count(), 0);
    });
}

#[test]
fn a_model_dir_is_refused_while_its_leader_lives_and_no_longer() {
    on_each_mount(|mount, folder| {
        let job = folder.counting_job(20);
        let command = || on(mount, folder.gradwell(&job));
        let mut first = command().set("train.step_delay_ms=60000").start();
        first.wait_for("initialising the weights");
        command().exits(2).said("in use by another job");
        // A login node may have the same folder with all its system calls.
        let mut elsewhere = folder.gradwell(&job);
        elsewhere.exits(2).said("in use by another job");
        first.kill();
        command().exits(0);
        folder.assert_each_row_counted(3);
    });
}

#[test]
fn a_claim_that_another_machine_is_placing_is_left_to_it() {
    let folder = Folder::new();
    let job = folder.counting_job(20);
    std::fs::create_dir_all(folder.path("model/leaders/.reserved-000001.json")).unwrap();
    on(GCSFUSE, folder.gradwell(&job)).exits(0);
    assert!(!folder.path("model/leaders/000001.json").exists());
    assert!(folder.path("model/leaders/000002.json").exists());
    folder.assert_each_row_counted(3);
}
