//! Who a process is, how it finds the others, and that all of them exit.

use crate::harness::*;

#[test]
fn workers_need_no_job_file_and_all_exit_by_themselves() {
    let folder = Folder::new();
    let job = folder.counting_job(300);
    let cluster = Cluster::new(&folder, &[("chief", 1), ("ps", 2), ("worker", 2)]);
    let (mut ps, mut workers) = (cluster.start("ps", ""), cluster.start("worker", ""));
    let mut chief = cluster.node("chief", 0, &job);
    chief.set("train.step_delay_ms=2").exits(0);
    all_exit(0, ps.iter_mut().chain(&mut workers));
    folder.assert_each_row_counted(3);
}
