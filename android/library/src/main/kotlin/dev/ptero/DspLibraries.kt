package dev.ptero

import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.nio.file.StandardCopyOption
import java.util.zip.ZipEntry
import java.util.zip.ZipFile

/** Tells the DSP where the app has its Skel library, which it can read only as a plain file. */
internal object DspLibraries {
    private const val INSIDE_APK = "!/"

    /** The values of `ADSP_LIBRARY_PATH` and `DSP_LIBRARY_PATH`, once they have been set. */
    var variables: List<*>? = null
        private set

    /** FastRPC reads the variables when it first opens the DSP, so only the first folder that has a Skel counts. */
    @Synchronized
    fun prepare(
        model: File,
        libraryFolder: String?,
    ) {
        if (variables != null || model.name.endsWith(".cpu.pte")) return
        val place = libraryFolder ?: (Native.call("library_path") as String?)?.substringBeforeLast('/') ?: return
        val folder =
            try {
                // On Android, this is the app's own cache.
                skelFolder(place, Device.chip?.generation, File(System.getProperty("java.io.tmpdir"), "ptero-dsp"))
            } catch (error: IOException) {
                throw UnsupportedDeviceException("cannot copy the NPU's library out of the APK: ${error.message}; free some space")
            }
        variables = folder?.let { Native.call("use_dsp_folder", "folder" to it.absolutePath) as List<*> }
    }

    /** A folder with the Skel for [generation], or with all if that is unknown. Null if [place] has none. */
    fun skelFolder(
        place: String,
        generation: Int?,
        cache: File,
    ): File? {
        val skel = Regex("libQnnHtpV${generation ?: "\\d+"}Skel\\.so")
        if (INSIDE_APK !in place) return File(place).takeIf { it.list().orEmpty().any(skel::matches) }
        ZipFile(place.substringBefore(INSIDE_APK)).use { apk ->
            val prefix = place.substringAfter(INSIDE_APK) + "/"
            val entries = apk.entries().toList().filter { it.name.startsWith(prefix) && skel.matches(it.name.removePrefix(prefix)) }
            if (entries.isEmpty()) return null
            // Named by content, so that an update of the app is not run with the old Skel.
            val folder = File(cache, entries.joinToString("-") { it.crc.toString(16) })
            cache
                .listFiles()
                .orEmpty()
                .filter { it != folder }
                .forEach { it.deleteRecursively() }
            entries.forEach { extract(apk, it, File(folder, it.name.removePrefix(prefix))) }
            return folder
        }
    }

    private fun extract(
        apk: ZipFile,
        entry: ZipEntry,
        file: File,
    ) {
        if (file.length() == entry.size) return
        val partial = Files.createTempFile(Files.createDirectories(file.toPath().parent), null, null)
        try {
            apk.getInputStream(entry).use { Files.copy(it, partial, StandardCopyOption.REPLACE_EXISTING) }
            Files.move(partial, file.toPath(), StandardCopyOption.ATOMIC_MOVE)
        } finally {
            Files.deleteIfExists(partial)
        }
    }
}
