package dev.ptero

import java.io.File
import java.io.IOException
import java.nio.file.Files
import java.util.Properties

/** The Skel libraries that the package `ptero-android-npu` puts among the app's assets, which [loader] finds in the APK. */
internal class PackagedSkels(
    private val loader: ClassLoader,
    private val index: Properties,
) {
    /** Of Qualcomm's libraries. */
    val release: String = index.getProperty("release")

    /** Gives [folder] the Skel for [generation], or all if that is unknown, unless it has them. */
    fun extract(
        generation: Int?,
        folder: File,
    ) {
        // The index changes with the libraries, so an update of the app is not run with the old Skel.
        val stamp = File(folder, shortHash(index.toSortedMap(compareBy { it.toString() }).toString()))
        if (!stamp.exists()) folder.deleteRecursively()
        Files.createDirectories(folder.toPath())
        stamp.createNewFile()
        for (name in index.stringPropertyNames().filter(skelNames(generation)::matches)) {
            val target = File(folder, name)
            if (target.exists()) continue
            val partial = File.createTempFile("skel", ".partial", folder)
            try {
                val asset = loader.getResourceAsStream("$ASSETS/$name") ?: throw IOException("the app lacks $ASSETS/$name")
                asset.use { source -> partial.outputStream().use { source.copyTo(it) } }
                moveIntoPlace(partial, target)
            } finally {
                partial.delete()
            }
        }
    }

    companion object {
        private const val ASSETS = "assets/ptero"

        fun find(loader: ClassLoader): PackagedSkels? =
            loader.getResourceAsStream("$ASSETS/npu.properties")?.use { PackagedSkels(loader, Properties().apply { load(it) }) }
    }
}

private fun skelNames(generation: Int?) = Regex("libQnnHtpV${generation ?: "\\d+"}Skel\\.so")

/** Tells the DSP where the app has its Skel library, which it can read only as a plain file. */
internal object DspLibraries {
    val packaged: PackagedSkels? by lazy { PackagedSkels.find(checkNotNull(DspLibraries::class.java.classLoader)) }

    /** The values of `ADSP_LIBRARY_PATH` and `DSP_LIBRARY_PATH`, once they have been set. */
    var variables: List<*>? = null
        private set

    /** FastRPC reads the variables when it first opens the DSP, so only the first folder that has a Skel counts. */
    @Synchronized
    fun prepare(
        model: File,
        libraryFolder: String?,
    ) {
        if (model.name.endsWith(".cpu.pte")) return
        val folder = skelFolder(libraryFolder) ?: return
        if (variables == null) variables = Native.call("use_dsp_folder", "folder" to folder.absolutePath) as List<*>
    }

    private fun skelFolder(libraryFolder: String?): File? {
        val generation = Device.chip?.generation
        val skels = packaged
        if (libraryFolder != null || skels == null) {
            val folder = File(libraryFolder ?: (Native.call("library_path") as String?)?.substringBeforeLast('/') ?: return null)
            return folder.takeIf { it.list().orEmpty().any(skelNames(generation)::matches) }
        }
        // On Android the temporary folder is the app's cache, which the system may clear. Its `noBackupFilesDir` lies beside that.
        val folder = File(System.getProperty("java.io.tmpdir")).resolveSibling("no_backup/ptero-dsp")
        try {
            skels.extract(generation, folder)
        } catch (error: IOException) {
            throw StorageException("cannot copy the NPU's library out of the APK: ${error.message}")
        }
        return folder
    }
}
