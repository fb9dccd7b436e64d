//! The first stage: which files a job names, on a disk or on S3, and their decompressed bytes.
//! Start with `find`.

mod class_folders;
mod decompress;
mod file;
mod find;
mod fingerprint;
mod followed;
mod idx_labels;
mod local;
mod pattern;
mod remote;
mod signature;
mod spec;
mod table_formats;
mod text;
mod unzip;

pub use decompress::{ByteReader, decompress};
pub use file::{CHANGED_ADVICE, DataFile, FileName, Split, file_size, image_path, open_file};
pub use find::{
    find_data_files, find_files, images_at, list_again, list_files, locate_file, nothing_at,
};
pub use fingerprint::{FULL_HASH_BYTES, Fingerprint};
pub use followed::Lister;
pub use idx_labels::idx_labels_path;
pub use pattern::has_image_extension;
pub use signature::{TFRECORD_HEADER_BYTES, is_tfrecord_header, masked_crc, parquet_footer};
pub use spec::{data_of, reads_idx};
pub use text::{Decoding, FoundEncoding, decode_text};
pub use unzip::open_archive;
