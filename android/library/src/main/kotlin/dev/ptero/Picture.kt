package dev.ptero

import java.io.File
import java.io.IOException
import java.lang.reflect.InvocationTargetException
import java.nio.ByteBuffer

/** The bytes of one pixel, 8 bits each. */
public enum class PixelFormat(
    internal val channels: Int,
) {
    GREY(1),
    RGB(3),
    RGBA(4),
}

/**
 * A picture for a model that [takes them][Model.takesPictures]. It keeps the array that it is given, so leave that unchanged.
 *
 * One that cannot be read gives an [InvalidOptionException] when it is used.
 */
public class Picture private constructor(
    private val bytes: ByteArray,
    private val shape: List<Int>?,
) {
    override fun equals(other: Any?): Boolean = other is Picture && other.shape == shape && other.bytes.contentEquals(bytes)

    override fun hashCode(): Int = bytes.contentHashCode()

    public companion object {
        private const val MAX_FILE_BYTES = 512L shl 20

        /** The bytes of a JPEG, PNG or WebP file. It is turned as its EXIF data says. */
        @JvmStatic
        public fun fromBytes(bytes: ByteArray): Picture = Picture(bytes, null)

        /** Reads such a file. */
        @JvmStatic
        public fun fromFile(file: File): Picture {
            if (file.length() > MAX_FILE_BYTES) throw InvalidOptionException("$file is over 512 MiB; save a smaller picture")
            try {
                return fromBytes(file.readBytes())
            } catch (error: IOException) {
                throw InvalidOptionException("cannot read the picture: ${error.message}").apply { initCause(error) }
            }
        }

        /** Upright pixels, row by row from the top, with no gap between the rows. */
        @JvmStatic
        public fun fromPixels(
            width: Int,
            height: Int,
            format: PixelFormat,
            pixels: ByteArray,
        ): Picture {
            checkSize(width, height, format)
            return Picture(pixels, listOf(width, height, format.channels))
        }

        /** The same for colours as Android packs them, `0xAARRGGBB`. */
        @JvmStatic
        public fun fromPixels(
            width: Int,
            height: Int,
            colors: IntArray,
        ): Picture {
            if (colors.size.toLong() != width.toLong() * height) {
                throw InvalidOptionException("${colors.size} colours are not $width by $height pixels")
            }
            return fromRows(width, height) { y, row -> colors.copyInto(row, 0, y * width, (y + 1) * width) }
        }

        /**
         * Copies an `android.graphics.Bitmap` of any config, so whatever Android can decode works, HEIC included.
         * The type is `Any` because the library also runs on a plain JVM.
         */
        @JvmStatic
        public fun fromBitmap(bitmap: Any): Picture {
            val type = bitmap.javaClass
            if (type.name != "android.graphics.Bitmap") throw InvalidOptionException("a ${type.name} is no android.graphics.Bitmap")
            try {
                val config = type.getMethod("getConfig").invoke(bitmap) as Enum<*>?
                return if (config?.name == "HARDWARE") fromHardwareBitmap(bitmap, config) else fromSoftwareBitmap(bitmap)
            } catch (error: InvocationTargetException) {
                throw InvalidOptionException("cannot read the bitmap: ${error.cause?.message}").apply { initCause(error.cause) }
            }
        }

        /** `ImageDecoder` makes these by default, and their pixels can be read only from a copy. */
        private fun fromHardwareBitmap(
            bitmap: Any,
            config: Enum<*>,
        ): Picture {
            val type = bitmap.javaClass
            val argb = config.javaClass.getField("ARGB_8888").get(null)
            val copy =
                type.getMethod("copy", config.javaClass, Boolean::class.java).invoke(bitmap, argb, false)
                    ?: throw InvalidOptionException("there is no memory to copy the bitmap; decode it at a smaller size")
            try {
                return fromSoftwareBitmap(copy)
            } finally {
                type.getMethod("recycle").invoke(copy)
            }
        }

        private fun fromSoftwareBitmap(bitmap: Any): Picture {
            val type = bitmap.javaClass
            val width = type.getMethod("getWidth").invoke(bitmap) as Int
            val height = type.getMethod("getHeight").invoke(bitmap) as Int
            val int = Int::class.java
            val getPixels = type.getMethod("getPixels", IntArray::class.java, int, int, int, int, int, int)
            return fromRows(width, height) { y, row -> getPixels.invoke(bitmap, row, 0, width, 0, y, width, 1) }
        }

        private fun fromRows(
            width: Int,
            height: Int,
            readRow: (y: Int, colors: IntArray) -> Unit,
        ): Picture {
            checkSize(width, height, PixelFormat.RGBA)
            val pixels = ByteBuffer.allocate(4 * width * height)
            val row = IntArray(width)
            for (y in 0 until height) {
                readRow(y, row)
                row.forEach { pixels.putInt(it.rotateLeft(8)) }
            }
            return fromPixels(width, height, PixelFormat.RGBA, pixels.array())
        }

        private fun checkSize(
            width: Int,
            height: Int,
            format: PixelFormat,
        ) {
            if (width < 1 || height < 1 || width.toLong() * height > Int.MAX_VALUE / format.channels) {
                throw InvalidOptionException("a picture cannot be $width by $height pixels")
            }
        }

        /** Runs [work] on the descriptions of native copies of [pictures]. */
        internal fun <T> lend(
            pictures: List<Picture>,
            work: (List<Json>) -> T,
        ): T {
            val held = mutableListOf<Long>()
            try {
                pictures.mapTo(held) { Native.storeBytes(it.bytes) }
                return work(pictures.zip(held) { picture, bytes -> mapOf("bytes" to bytes, "shape" to picture.shape) })
            } finally {
                held.forEach(Native::free)
            }
        }
    }
}
