//! TIFF. The `image` crate's reader lacks palettes, and grey of floats or signed numbers.

use std::borrow::Cow;
use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use ndarray::{Array3, Axis};
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{ByteOrder, PhotometricInterpretation as Photometric, Tag};

use super::limits::check_size;
use super::photo::damaged;
use super::pixels::{Pixels, Sample, finite};
use super::raster::{Alpha, Channels, Raster};

/// The bits of `NewSubfileType` for a thumbnail and for a mask.
const NO_PAGE: u32 = 0b101;
const SAVE_PLAINLY: &str = "save it as grey or RGB, or as .npy";

/// A file's first page.
struct Page<'a> {
    decoder: Decoder<Cursor<Cow<'a, [u8]>>>,
    /// As stored.
    sides: [usize; 2],
    /// As in EXIF: 1 to 8.
    orientation: u32,
    photometric: Photometric,
    /// The values of a pixel as stored.
    samples: usize,
    channels: Channels,
}

pub fn shape(bytes: &[u8]) -> Result<Vec<usize>> {
    let page = Page::open(bytes)?;
    let [height, width] = page.upright_sides();
    Ok(vec![height, width, page.channels.colours])
}

pub fn decode(bytes: &[u8], max_pixels: u64) -> Result<Raster> {
    let mut page = Page::open(bytes)?;
    check_size(&page.sides, max_pixels)?;
    // A tile may be wider than the image, and is given memory by the row.
    check_size(&[page.decoder.chunk_dimensions().0 as usize], max_pixels)?;
    page.check_is_alone()?;
    Ok(Raster {
        sides: page.upright_sides(),
        channels: page.channels,
        values: page.pixels()?,
    })
}

fn decoder_of(bytes: Cow<[u8]>) -> Result<Decoder<Cursor<Cow<[u8]>>>> {
    let mut limits = Limits::default();
    // `data.max_pixels` bounds the first, and the file's size the second.
    (limits.decoding_buffer_size, limits.intermediate_buffer_size) = (usize::MAX, bytes.len());
    let decoder = Decoder::new(Cursor::new(bytes)).map_err(damaged)?;
    Ok(decoder.with_limits(limits))
}

fn first_of(decoder: &mut Decoder<Cursor<Cow<[u8]>>>, tag: Tag) -> Result<Option<u32>> {
    let values = decoder.find_tag_unsigned_vec(tag).map_err(damaged)?;
    Ok(values.and_then(|values| values.first().copied()))
}

/// The library reads no pixels of a file with a palette, so this copy calls their indices grey.
fn relabelled_as_grey(bytes: &[u8], directory: usize, order: ByteOrder) -> Option<Vec<u8>> {
    let is_big_tiff = bytes[2..4].contains(&b'+');
    let (count, entry, value) = if is_big_tiff { (8, 20, 12) } else { (2, 12, 8) };
    let tag = Tag::PhotometricInterpretation.to_u16();
    let tag = match order {
        ByteOrder::LittleEndian => tag.to_le_bytes(),
        ByteOrder::BigEndian => tag.to_be_bytes(),
    };
    let mut copy = bytes.to_vec();
    let mut entries = copy.get_mut(directory + count..)?.chunks_exact_mut(entry);
    let entry = entries.find(|entry| entry.starts_with(&tag))?;
    *entry[value..].iter_mut().find(|byte| **byte != 0)? = Photometric::BlackIsZero.to_u16() as u8;
    Some(copy)
}

impl<'a> Page<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self> {
        let mut decoder = decoder_of(bytes.into())?;
        let (width, height) = decoder.dimensions().map_err(damaged)?;
        let mut tag = |tag| first_of(&mut decoder, tag);
        let photometric = tag(Tag::PhotometricInterpretation)?
            .and_then(|number| Photometric::from_u16(number as u16))
            .context("it does not say what its values mean")?;
        let samples = tag(Tag::SamplesPerPixel)?.unwrap_or(1) as usize;
        let alpha = match (tag(Tag::ExtraSamples)?, photometric, samples) {
            (Some(1), ..) => Alpha::Premultiplied,
            (Some(2), ..) | (None, Photometric::RGB, 4) => Alpha::Straight,
            _ => Alpha::None,
        };
        let colours = match (photometric, samples - usize::from(alpha != Alpha::None)) {
            (Photometric::BlackIsZero | Photometric::WhiteIsZero, 1) => 1,
            // GDAL writes three bands as grey with two more.
            (Photometric::RGB | Photometric::YCbCr | Photometric::BlackIsZero, 3) => 3,
            (Photometric::RGBPalette, 1) | (Photometric::CMYK, 4) if alpha == Alpha::None => 3,
            _ => bail!("it has {samples} channel(s) of {photometric:?}; {SAVE_PLAINLY}"),
        };
        ensure!(
            tag(Tag::FillOrder)? != Some(2),
            "its bits are in reverse order, as a fax's are; save it as PNG"
        );
        let orientation = tag(Tag::Orientation).ok().flatten().unwrap_or(1);
        if photometric == Photometric::RGBPalette {
            let directory = decoder.ifd_pointer().map_or(0, |pointer| pointer.0);
            let copy = relabelled_as_grey(bytes, directory as usize, decoder.byte_order());
            decoder = decoder_of(copy.context("its header is damaged")?.into())?;
        }
        Ok(Self {
            decoder,
            sides: [height as usize, width as usize],
            orientation,
            photometric,
            samples,
            channels: Channels { colours, alpha },
        })
    }

    fn is_transposed(&self) -> bool {
        (5..=8).contains(&self.orientation)
    }

    fn upright_sides(&self) -> [usize; 2] {
        let [height, width] = self.sides;
        if self.is_transposed() {
            [width, height]
        } else {
            [height, width]
        }
    }

    fn check_is_alone(&mut self) -> Result<()> {
        let is_page = |decoder: &mut _| {
            first_of(decoder, Tag::NewSubfileType).map(|kind| kind.unwrap_or(0) & NO_PAGE == 0)
        };
        ensure!(
            is_page(&mut self.decoder)?,
            "it begins with a thumbnail, as a camera's raw file does; {SAVE_PLAINLY}"
        );
        while self.decoder.more_images() {
            self.decoder.next_image().map_err(damaged)?;
            ensure!(
                !is_page(&mut self.decoder)?,
                "it has several pages; save each as a file of its own, or a stack as .npy or NIfTI"
            );
        }
        self.decoder.seek_to_image(0).map_err(damaged)
    }

    fn pixels(&mut self) -> Result<Pixels> {
        use DecodingResult::{F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
        let bits = first_of(&mut self.decoder, Tag::BitsPerSample)?.unwrap_or(1) as usize;
        let mut stored = U8(Vec::new());
        let layout = self.decoder.read_image_to_buffer(&mut stored);
        let is_planar = layout.map_err(damaged)?.planes > 1;
        let numbers = match stored {
            U8(packed) if bits < 8 || self.photometric == Photometric::RGBPalette => {
                let values = self.looked_up(&packed, bits)?;
                return self.upright(values, false).map(Pixels::Bytes);
            }
            U8(values) => return self.photo(values, is_planar).map(Pixels::Bytes),
            U16(values) => return self.photo(values, is_planar).map(Pixels::Words),
            U32(values) => as_numbers(values, |value| value as f32),
            U64(values) => as_numbers(values, |value| value as f32),
            I8(values) => as_numbers(values, f32::from),
            I16(values) => as_numbers(values, f32::from),
            I32(values) => as_numbers(values, |value| value as f32),
            I64(values) => as_numbers(values, |value| value as f32),
            F16(values) => as_numbers(values, f32::from),
            F32(values) => values,
            F64(values) => as_numbers(values, |value| value as f32),
        };
        ensure!(
            self.channels.alpha == Alpha::None,
            "it has transparency, but plain numbers have no white to lie on; {SAVE_PLAINLY}"
        );
        self.photo(finite(numbers)?, is_planar).map(Pixels::Numbers)
    }

    /// The colour or the grey of each index. Every row begins with a new byte.
    fn looked_up(&mut self, packed: &[u8], bits: usize) -> Result<Vec<u8>> {
        ensure!(
            8 % bits == 0 && self.samples == 1,
            "it has {} channel(s) of {bits} bits; {SAVE_PLAINLY}",
            self.samples
        );
        let (levels, width, colours) = (1usize << bits, self.sides[1], self.channels.colours);
        // All the reds come first.
        let table: Vec<u8> = if self.photometric == Photometric::RGBPalette {
            let words = self.decoder.get_tag_u16_vec(Tag::ColorMap);
            let words = words.map_err(damaged)?;
            // As libtiff does, allow for old programs that wrote bytes here.
            let shift = 8 * u8::from(words.iter().any(|&word| word > 255));
            words.iter().map(|word| (word >> shift) as u8).collect()
        } else {
            Vec::from_iter((0..levels).map(|level| (255 * level / (levels - 1)) as u8))
        };
        ensure!(table.len() == colours * levels, "its palette is damaged");
        let mut values = Vec::with_capacity(self.sides[0] * width * colours);
        for row in packed.chunks_exact((width * bits).div_ceil(8)) {
            for bit in (0..width).map(|column| column * bits) {
                let index = usize::from(row[bit / 8] >> (8 - bits - bit % 8)) % levels;
                values.extend(table[index..].iter().step_by(levels));
            }
        }
        Ok(values)
    }

    fn photo<T: Sample>(&self, values: Vec<T>, is_planar: bool) -> Result<Vec<T>> {
        let values = self.upright(values, is_planar)?;
        let rgb: fn(&[T]) -> [f32; 3] = match self.photometric {
            Photometric::CMYK => |ink| {
                let [cyan, magenta, yellow, black] = [0, 1, 2, 3].map(|at| ink[at].into());
                [cyan, magenta, yellow].map(|ink| (T::WHITE - ink) * (1.0 - black / T::WHITE))
            },
            Photometric::YCbCr => |pixel| {
                let luma: f32 = pixel[0].into();
                let [blue, red] = [1, 2].map(|at| pixel[at].into() - (T::WHITE + 1.0) / 2.0);
                [1.402 * red, -0.344136 * blue - 0.714136 * red, 1.772 * blue].map(|c| luma + c)
            },
            Photometric::RGBPalette => bail!("its palette has over 256 colours; {SAVE_PLAINLY}"),
            _ => return Ok(values),
        };
        let pixels = values.chunks_exact(self.samples);
        Ok(pixels.flat_map(rgb).map(T::nearest).collect())
    }

    fn upright<T: Copy>(&self, values: Vec<T>, is_planar: bool) -> Result<Vec<T>> {
        let [height, width] = self.sides;
        let samples = self.samples.max(self.channels.colours);
        let mut array = if is_planar {
            Array3::from_shape_vec([samples, height, width], values)
                .map(|planes| planes.permuted_axes([1, 2, 0]))
        } else {
            Array3::from_shape_vec([height, width, samples], values)
        }
        .map_err(damaged)?;
        if self.is_transposed() {
            array.swap_axes(0, 1);
        }
        for (axis, reversed_in) in [[3, 4, 7, 8], [2, 3, 6, 7]].iter().enumerate() {
            if reversed_in.contains(&self.orientation) {
                array.invert_axis(Axis(axis));
            }
        }
        Ok(array.iter().copied().collect())
    }
}

fn as_numbers<T>(values: Vec<T>, convert: fn(T) -> f32) -> Vec<f32> {
    values.into_iter().map(convert).collect()
}
