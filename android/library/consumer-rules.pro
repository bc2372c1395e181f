# libptero_jni.so exports its functions under this class's and these methods' names.
-keep class dev.ptero.Native {
    native <methods>;
}

# These constants are matched with the native library's names.
-keepclassmembers enum dev.ptero.* {
    <fields>;
    public static **[] values();
    public static ** valueOf(java.lang.String);
}
