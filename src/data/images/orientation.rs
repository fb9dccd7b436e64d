//! Which way a NIfTI file's axes run, decided as nibabel's `as_closest_canonical` does.

use anyhow::{Result, ensure};
use nifti::NiftiHeader;

/// For each of the file's axes, its direction towards the subject's right, front and top.
type Directions = [[f64; 3]; 3];

/// The iteration halves the error at worst, and a determinant above `FLAT` bounds that.
const STEPS: usize = 50;
const FLAT: f64 = 1e-9;

/// The file's axes that run closest to right, front and top, each with whether it runs backwards.
pub fn closest_to_ras(header: &NiftiHeader) -> Result<[(usize, bool); 3]> {
    let directions = directions(header).map(|axis| axis.map(|x| x / dot(axis, axis).sqrt()));
    ensure!(
        dot(directions[0], cross(directions[1], directions[2])).abs() > FLAT,
        "its header gives no valid orientation; repair it, or set the feature's orientation to \"stored\""
    );
    let axes = without_shear(directions);
    // The clearest axis chooses first, so the order in the file does not matter.
    let clarity = axes.map(|axis| axis.map(f64::abs).into_iter().fold(0.0, f64::max));
    let (mut order, mut free, mut chosen) = ([0, 1, 2], vec![0, 1, 2], [(0, false); 3]);
    order.sort_by(|&a, &b| clarity[b].total_cmp(&clarity[a]));
    for axis in order {
        let share = |towards: usize| axes[axis][towards].abs();
        free.sort_by(|&a, &b| share(b).total_cmp(&share(a)).then(a.cmp(&b)));
        let towards = free.remove(0);
        chosen[towards] = (axis, axes[axis][towards] < 0.0);
    }
    Ok(chosen)
}

fn directions(header: &NiftiHeader) -> Directions {
    let is_set = |code: i16| (1..=5).contains(&code);
    if is_set(header.sform_code) {
        let rows = [header.srow_x, header.srow_y, header.srow_z];
        return [0, 1, 2].map(|axis| rows.map(|row| row[axis].into()));
    }
    if !is_set(header.qform_code) {
        // Analyze's convention, which NIfTI replaced.
        return [[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]];
    }
    let vector = [header.quatern_b, header.quatern_c, header.quatern_d].map(f64::from);
    let scalar = (1.0 - dot(vector, vector)).max(0.0).sqrt();
    let third = if header.pixdim[0] == -1.0 { -1.0 } else { 1.0 };
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, third]].map(|axis| {
        let once = cross(vector, axis);
        let twice = cross(vector, once);
        [0, 1, 2].map(|at| axis[at] + 2.0 * (scalar * once[at] + twice[at]))
    })
}

/// The nearest perpendicular directions, by Newton's iteration for the polar decomposition.
fn without_shear(directions: Directions) -> Directions {
    (0..STEPS).fold(directions, |axes, _| {
        let normals = [0, 1, 2].map(|axis| cross(axes[(axis + 1) % 3], axes[(axis + 2) % 3]));
        let volume = dot(axes[0], normals[0]);
        [0, 1, 2]
            .map(|axis| [0, 1, 2].map(|at| (axes[axis][at] + normals[axis][at] / volume) / 2.0))
    })
}

fn dot(a: [f64; 3], b: [f64; 3]) -> f64 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn cross(a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
    [(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i])
}
